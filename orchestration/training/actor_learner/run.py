"""A learner: a run whose batches are the experience that its actors make."""

from collections.abc import Iterator
from typing import Any

from orchestration.training.actor_learner.experience_queue import ExperienceQueue
from orchestration.training.batches import MicroBatches
from orchestration.training.model.submodules import named_module
from orchestration.training.run import Run


class LearnerRun(Run):
    has_static_step = can_halve_batches = False
    weight_keys = (*Run.weight_keys, "acting_at")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        if served := self.experiment.actors.server:
            named_module("actors.server", self.model, served)
        self.queue = ExperienceQueue(self.experiment, self.workload, self.trainable, self.model, self.ranks.device)

    def batches(self) -> Iterator[MicroBatches]:
        while True:
            experiences = self.queue.experiences(self.progress.step, self.means)
            yield [(experience, 1 / len(experiences)) for experience in experiences]

    def after_backward(self, optimizer: str) -> None:
        if optimizer == next(iter(self.optimizers)):
            self.queue.note_gradient()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"actors": self.queue.state_dict(), "acting_at": self.trainable.acting_at}

    def load_weights(self, state: dict[str, Any]) -> None:
        super().load_weights(state)
        self.trainable.acting_at = state["acting_at"]

    def load(self, state: dict[str, Any], location: str, from_other_run: bool = False) -> None:
        super().load(state, location, from_other_run)
        self.queue.load_state_dict(state["actors"])

    def _progress_metrics(self, since_step: int, seconds: float) -> dict[str, float]:
        made = (self.progress.step - since_step) * self.experiment.trainer.micro_batches
        chances = {f"psi/{name}": chance for name, chance in self.queue.chances.items()}
        return {"experiences_per_second": made / seconds} | chances

    def _why_not_validated(self, available: Any) -> str:
        if (why := super()._why_not_validated(available)) or "val/loss" in available:
            return why
        return " act() made no experience from the validation data; score that in an evaluate() method."
