import functions

import orchestration

if __name__ == "__main__":
    functions.saves(orchestration.current_trial().params)
