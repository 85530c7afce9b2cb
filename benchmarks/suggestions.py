"""The driver's CPU time under `search.budget`, near 500 and near 5,000 trials.

It times a suggestion, handing out an assignment, and taking in a report. A worker waits only for the last two.

python benchmarks/suggestions.py
"""

import statistics
import tempfile
import time

import numpy as np
from simulated_sweep import Simulation


class Bowl:
    space = {f"x{index}": {"uniform": [0, 1]} for index in range(8)}  # noqa: RUF012
    length = 10

    def curves(self, values, noise):
        return [np.square(values - 0.3).sum() + 1 / np.arange(1, 11) + noise.normal(0, 0.01, 10)] * 2


def main():
    with tempfile.TemporaryDirectory() as folder:
        simulation = Simulation(folder, Bowl(), 0, {"budget": 2000, "trials": 5000}, knows_length=True)
        coordinator, seconds = simulation.coordinator, {"suggest": [], "assign": [], "receive": []}

        def timed(name, method):
            def call(*arguments):
                began, result = time.thread_time(), method(*arguments)
                seconds[name].append((len(coordinator.ledger.trials), time.thread_time() - began))
                return result

            return call

        for name, owner in zip(seconds, [coordinator.scheduling, coordinator, coordinator], strict=True):
            setattr(owner, name, timed(name, getattr(owner, name)))
        simulation.run(workers=8)
    for count in (500, 5000):
        for name, calls in seconds.items():
            near = [1000 * took for trials, took in calls if 0.8 * count <= trials < count]
            print(f"{count} trials, {name}: mean {statistics.mean(near):.1f} ms, longest {max(near):.0f} ms")


if __name__ == "__main__":
    main()
