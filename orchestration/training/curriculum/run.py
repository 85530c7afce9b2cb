"""A run that follows a curriculum. Its `StagePlan` chooses the batches; this adds each stage's rate."""

from typing import Any

from orchestration.training.curriculum.history import history_of
from orchestration.training.loading.workload import Job
from orchestration.training.run import Run


class CurriculumRun(Run):
    def rate_factor(self, step: int) -> float:
        """A stage's rate takes the place of the optimizer's. Groups and the schedule keep their proportions."""
        rate = self.stages.at(step).settings.lr
        return rate / next(iter(self.optimizers.values())).defaults["lr"] if rate else 1.0

    def facts(self, job: Job) -> dict[str, Any]:
        return super().facts(job) | {"stages": history_of(self.stages, job)}

    def _progress_metrics(self, since_step: int, seconds: float) -> dict[str, float]:
        stage = self.stages.planned.index(self.stages.at(self.progress.step))
        return {"stage": stage} | super()._progress_metrics(since_step, seconds)
