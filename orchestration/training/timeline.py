"""A run's length, and the steps at which things happen."""

from dataclasses import dataclass

from orchestration.config.experiment import Experiment
from orchestration.config.values import Span


@dataclass(frozen=True)
class Timeline:
    per_epoch: int
    total: int
    validate_every: int
    log_every: int
    save_every: int | None
    number_every: int | None
    predictions: range
    histograms: range

    @classmethod
    def of(cls, experiment: Experiment, per_epoch: int) -> "Timeline":
        trainer, every, numbered = (experiment.trainer, experiment.checkpoint.every, experiment.checkpoint.numbered)
        total, inference = trainer.total_steps(per_epoch), experiment.inference

        def steps(period: Span | None, first: Span | None = None) -> range:
            return (
                range((first or period).in_steps(per_epoch), total + 1, period.in_steps(per_epoch))
                if period
                else range(0)
            )

        return cls(
            per_epoch,
            total,
            trainer.validate_every.in_steps(per_epoch),
            trainer.log_every.in_steps(per_epoch),
            None if every.unit == "seconds" else every.in_steps(per_epoch),
            numbered.in_steps(per_epoch) if numbered else None,
            steps(inference.every, inference.start) if inference else range(0),
            steps(trainer.histograms_every),
        )

    def epoch(self, step: int) -> int:
        """The epoch, counted from 1, in which a step was made."""
        return -(-step // self.per_epoch)

    def validates(self, step: int) -> bool:
        return step % self.validate_every == 0 or step == self.total

    def logs(self, step: int) -> bool:
        return step % self.log_every == 0 or self.validates(step)

    def numbers(self, step: int) -> bool:
        return bool(self.number_every and step % self.number_every == 0)

    def saves(self, step: int) -> bool:
        return self.validates(step) or self.numbers(step) or bool(self.save_every and step % self.save_every == 0)
