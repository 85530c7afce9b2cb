"""A run with several tasks. They take turns, and each brings its own head and optimizer."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from orchestration.config.curriculum import Stage
from orchestration.config.values import Span
from orchestration.data import randomness
from orchestration.data.order import derive_seed
from orchestration.errors import InputError, SettingError
from orchestration.training.batches import MicroBatches
from orchestration.training.checkpointing.checkpoints import DamagedCheckpoint
from orchestration.training.curriculum.stages import PlannedStage, StagePlan
from orchestration.training.distributed import synchronise_batch_norm
from orchestration.training.loading.workload import Job
from orchestration.training.model import weights
from orchestration.training.model.modes import for_training, noting_eval_calls
from orchestration.training.model.ownership import is_tied_to, with_own_memory
from orchestration.training.multitask.heads import Heads
from orchestration.training.multitask.model import Multitask
from orchestration.training.multitask.optimizers import build_part_optimizer, check_part_optimizers
from orchestration.training.multitask.pretrained_heads import PretrainedHeads
from orchestration.training.multitask.task_order import TaskOrder, forgetting
from orchestration.training.run import Run
from orchestration.training.timeline import StageSteps
from orchestration.training.trainable import Output, metrics_on


class TaskPlan(StagePlan):
    """One stage, whose sample order goes from task to task."""

    def _plan(self) -> list[PlannedStage]:
        experiment, tasks = self.experiment, self.workload.tasks
        size = experiment.trainer.batch_size
        seeds = {name: derive_seed("task", experiment.seed, name) for name in tasks}
        self.task_order = TaskOrder(experiment, {name: self._order(tasks[name], size, seeds[name]) for name in tasks})
        total = self.task_order.total
        stage = Stage(duration=Span(total, "steps"), data=dict.fromkeys(tasks, 1))
        lengths = {task.splits.tokens_per_sample for task in tasks.values()}
        return [PlannedStage(stage, 0, total, self.task_order, tasks, 0, lengths.pop() if len(lengths) == 1 else None)]

    def _stage_steps(self) -> list[StageSteps]:
        return self.task_order.stage_steps


class MultitaskRun(Run):
    stage_plan = TaskPlan
    has_static_step = has_fixed_parameters = False
    model: Multitask
    stages: TaskPlan

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.task_order = self.stages.task_order
        self.pretrained_heads = PretrainedHeads(self.experiment, self.workload, self.trainable)
        if self.experiment.trainer.pretrained:
            with randomness.preserved(self.ranks.device):
                self.notes += self.pretrained_heads.describe_fits(self._new_head)
        self.heads = self._new_heads()

    def batches(self) -> Iterator[MicroBatches]:
        shared, turn_end = list(self.core.parameters()), 0
        for micro_batches in super().batches():
            if self.progress.step >= turn_end:
                task, turn_end = self.task_order.turn(self.progress.step)
            self.heads.train(task)
            self.parameters = shared + self.heads.current.parameters
            yield micro_batches

    def optimizers_for(self, name: str) -> list[Optimizer]:
        if name != "main":
            return super().optimizers_for(name)
        return list(self._logged_optimizers().values())

    def record_loss(self, output: Output, samples: int, name: str) -> None:
        super().record_loss(output, samples, name)
        self.means.add(f"{self.heads.trained}/loss", output.loss, samples if output.weight is None else output.weight)

    def after_step(self, metrics: dict[str, float] | None) -> None:
        super().after_step(metrics)
        self.heads.after_step(metrics)

    def select_source(self, name: str) -> Mapping[str, Any]:
        self.heads.select(name)
        return metrics_on(self.ranks.device, self.trainable, self.workload.tasks[name].splits)

    def derived_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        if not self.task_order.is_continual:
            return {}
        return forgetting(self.task_order, self.experiment.objective, self.progress.step, metrics, self.progress.peaks)

    def facts(self, job: Job) -> dict[str, Any]:
        if not (order := self.task_order).is_continual:
            return super().facts(job)
        return super().facts(job) | {"turns": dict(zip(order.names, order.bounds[1:].tolist(), strict=True))}

    def new_side_files(self) -> Iterator[tuple[str, bytes]]:
        return self.heads.take_changed()

    def side_files(self) -> list[str]:
        return list(self.heads.saved_as.values())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"heads": self.heads.state_dict()}

    def load(self, state: dict[str, Any], location: str, from_other_run: bool = False) -> None:
        """The heads come first, so that a damaged one leaves the run as it was."""
        try:
            self.heads.load(state["heads"], location, from_other_run)
        except DamagedCheckpoint:
            self.heads = self._new_heads()
            raise
        super().load(state, location, from_other_run)

    def _wrap(self, core: nn.Module) -> Multitask:
        model = Multitask(core)
        with randomness.preserved(self.ranks.device):  # only to check the settings against; `Heads` makes the real ones
            model.set_task("", self._new_head(next(iter(self.workload.tasks))))
        return model

    def _build_optimizers(self) -> dict[str, Optimizer]:
        check_part_optimizers(self.experiment, self.model)
        if self.experiment.tasks.freeze == "shared":
            weights.freeze(self.core)
            if not list(self.model.head.parameters()):
                raise SettingError("tasks.freeze", "leaves nothing to train, since a task has no head() with weights.")
        shared = build_part_optimizer(self.experiment, "shared", self.core)
        return {"main": shared} if shared else {}

    def _build_metrics(self) -> dict[str, Any]:
        """Each task has its own; see `select_source`."""
        return {}

    def _logged_optimizers(self) -> dict[str, Optimizer]:
        head = self.heads.current.optimizer
        return self.optimizers | {"head": head} if head else self.optimizers

    def _new_heads(self) -> Heads:
        return Heads(self.experiment, self.model, self.task_order, self._first_head, self.ranks.device)

    def _first_head(self, task: str) -> nn.Module:
        """With pretrained weights, where there are some."""
        self.pretrained_heads.load(task, head := self._new_head(task))
        return head

    def _new_head(self, task: str) -> nn.Module:
        with noting_eval_calls() as chosen:
            head = self.trainable.head(self.experiment.model, self.workload.tasks[task].splits)
        if is_tied_to(head, self.core):
            raise InputError(
                "A head can't hold weights of the shared module, since it comes and goes. Use them in loss()."
            )
        head = for_training(with_own_memory(head), chosen)
        if self.experiment.trainer.init:
            weights.initialise(head, self.experiment.trainer.init)
        if self.ranks.size > 1:
            synchronise_batch_norm(head)
        return head
