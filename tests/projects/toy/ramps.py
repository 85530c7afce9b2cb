"""A schedule that counts steps in a global of its own file."""

steps = 0


def restart():
    global steps
    steps = 0


def next_weight():
    global steps
    steps += 1
    return 1 + (steps > 30)
