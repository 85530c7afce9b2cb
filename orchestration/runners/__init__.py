"""The ways to be a trial. Each has a `Runner` for the workers, and a `RunnerPlan` for the driver."""
