"""What the driver knows about trials of a `Trainable`."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from orchestration.config.space import searched_keys
from orchestration.planning.plan import Plan
from orchestration.runners.trainable.prefixes import TrainablePrefixes
from orchestration.runners.trainable.runner import TrainableRunner
from orchestration.training.checkpointing import checkpoints
from orchestration.training.loading.workload import Job
from orchestration.training.run_types import run_type
from orchestration.trial.runner import InheritedBest, Runner, RunnerPlan, WorkerContext


class TrainablePlan(RunnerPlan):
    def __init__(self, plan: Plan, job: Job) -> None:
        self.plan, self.job = plan, job
        experiment, workload = plan.experiment, plan.workload
        self.roles = plan.roles
        self.shared_data, self.shared_bytes = workload, workload.nbytes
        self.final_tasks = ["test"] if workload.sources_with("test") else []
        if workload.splits.val is not None and not workload.tasks:
            self.final_tasks += filter(workload.overrides, ("baseline", "figures"))
        if best := plan.inherited:
            side_files = checkpoints.side_files_of(best.checkpoint)
            self.inherited = InheritedBest(best.step, best.metrics, best.checkpoint, side_files)
        # A trial that goes on from another's checkpoint would lack the files from before it.
        leaves_files = (
            experiment.inference
            or experiment.trainer.histograms_every
            or experiment.checkpoint.numbered
            or plan.project.source.logs_artifacts()
        )
        # Through a reference, a key that should matter only later can change the first step.
        if plan.job.data_is_repeatable and not (
            plan.project.document.references or leaves_files or workload.tasks or self.roles
        ):
            self.prefixes = TrainablePrefixes(plan)

    def settings_of(self, params: dict[str, Any], replicate: int, halvings: int) -> dict[str, Any]:
        return self.plan.project.settings_of(params, replicate, halvings)

    def runner_factory(self) -> Callable[[WorkerContext], Runner]:
        return partial(TrainableRunner, self.job)

    @cached_property
    def fold_sizes(self) -> list[int]:  # type: ignore[override]
        return [len(rows.train) for rows in self.plan.folds]

    @cached_property
    def validations(self) -> int:  # type: ignore[override]
        experiment, workload = self.plan.experiment, self.plan.workload
        return len(run_type(experiment, workload).stage_plan(experiment, workload, False).timeline.validation_steps)

    def make_whole(self, checkpoint: str) -> bool:
        try:
            checkpoints.make_whole(checkpoint)
        except checkpoints.DamagedCheckpoint:
            return False
        return True

    @cached_property
    def can_step_together(self) -> bool:  # type: ignore[override]
        return not any(self._obstacles_to_any_cohort.values())

    @cached_property
    def fusion_obstacle(self) -> str | None:  # type: ignore[override]
        """What rules fusion out before any model is built."""
        plan, trainer = self.plan, self.plan.experiment.trainer
        methods = list(filter(plan.workload.overrides, ("step", "parameters", "state", "evaluation_model")))
        keys = {f"trainer.{key}" for key in ("compile", "micro_batches", "precision", "activation_checkpointing")}
        unfusable = keys & set(searched_keys(plan.project.space))
        obstacles = self._obstacles_to_any_cohort | {
            f"the trainable has its own {' and '.join(methods)}": bool(methods),
            "trainer.compile is on": trainer.compile,
            "trainer.activation_checkpointing is on": trainer.activation_checkpointing,
            "trainer.micro_batches is above 1": trainer.micro_batches > 1,
            "fp16 scales each one's loss differently": trainer.precision == "fp16",
            f"the search varies {', '.join(sorted(unfusable))}": bool(unfusable),
        }
        return next((why for why, applies in obstacles.items() if applies), None)

    @property
    def _obstacles_to_any_cohort(self) -> dict[str, bool]:
        plan, experiment = self.plan, self.plan.experiment
        return {
            "each has several workers": experiment.resources.workers > 1,
            "the trainable logs artifacts": plan.project.source.logs_artifacts(),
            "they follow a curriculum": bool(experiment.curriculum),
            "each has actors or an evaluator": bool(self.roles),
            "a module has a device of its own": bool(experiment.resources.auxiliary),
            "they have several tasks": bool(plan.workload.tasks),
            "the data set is iterable": bool(plan.workload.iterables),
            "the data set's items don't repeat": not plan.job.data_is_repeatable,
        }
