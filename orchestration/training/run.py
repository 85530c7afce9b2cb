"""Everything that one run carries from step to step, and so everything that a checkpoint holds."""

import copy
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from orchestration.config.experiment import Experiment
from orchestration.data import randomness
from orchestration.data.batches import Loader, load
from orchestration.data.order import Order, derive_seed
from orchestration.errors import SettingError, suggest
from orchestration.ranks import Ranks
from orchestration.training.batches import MicroBatches, data_batches
from orchestration.training.checkpointing import checkpoints
from orchestration.training.curriculum.stages import StagePlan
from orchestration.training.distributed import synchronise_batch_norm
from orchestration.training.evaluation.means import Means, combine
from orchestration.training.loading.workload import Job, Workload
from orchestration.training.model import weights
from orchestration.training.model.blocks import checkpoint_activations
from orchestration.training.model.frozen import FrozenWeights, WeightPool
from orchestration.training.model.modes import (
    evaluating,
    set_switches,
    switched_since,
    switches_of,
)
from orchestration.training.model.ownership import with_own_memory
from orchestration.training.model.submodules import has_batch_norm, named_module, place_on_device
from orchestration.training.optim.optimizer_modes import evaluation_weights, has_modes
from orchestration.training.optim.optimizers import (
    build_optimizers,
    load_optimizer_state,
    optimizer_state,
)
from orchestration.training.optim.schedules import Schedule
from orchestration.training.sharding import ShardedModel
from orchestration.training.trainable import Output, build_model, metrics_on
from orchestration.trial.messages import Row, RunId, RunReport


@dataclass
class Progress:
    step: int = 0
    validations: int = 0
    best_cost: float = math.inf  # as patience sees it: a gain below min_delta doesn't count
    waited: int = 0
    peaks: dict[str, float] = field(default_factory=dict)  # the best cost of each task whose turn has ended
    plateau_history: list[tuple[int, float]] = field(default_factory=list)


class Run:
    """Plain training on batches of the data. Other kinds subclass it, to add state and a source of batches."""

    stage_plan: ClassVar[type[StagePlan]] = StagePlan
    has_static_step: ClassVar[bool] = (
        True  # each step runs the same modules on a batch of the data, as CUDA graphs need
    )
    has_fixed_parameters: ClassVar[bool] = True  # as DDP needs
    weight_keys: ClassVar[tuple[str, ...]] = ("model", "extra", "evaluation_model")  # what `load_weights` reads
    can_halve_batches: ClassVar[bool] = True  # after running out of memory

    def __init__(
        self,
        run: RunId,
        experiment: Experiment,
        workload: Workload,
        ranks: Ranks,
        channels_last: bool = False,
        pool: WeightPool | None = None,
    ) -> None:
        self.experiment = experiment
        self.workload = workload
        self.ranks = ranks
        self.id = run
        self.report = RunReport(run)
        self.notes: list[str] = []
        self.provenance: dict[str, Any] = {}
        self.progress = Progress()
        self.means = Means()
        self.load_batches: Loader = load
        trainer = experiment.trainer
        shards = trainer.strategy == "fsdp" and ranks.size > 1
        self.frozen = FrozenWeights(pool if self.has_static_step and not shards else None)

        randomness.seed_all(experiment.seed)
        self.trainable = workload.new_trainable()
        self.core = self._build_model(shards)  # what the trainable's `model()` gave
        for module in self.core.modules() if channels_last else ():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Conv3d | nn.ConvTranspose3d):
                layout = torch.channels_last if module.weight.dim() == 4 else torch.channels_last_3d
                module.to(memory_format=layout)
        # Again, since pretrained weights and a new layout replace some.
        self._share_frozen(nn.ModuleList(self.networks.values()))
        self.sharded = ShardedModel(self.core, ranks) if shards else None
        self.model = self._wrap(self.core)  # what its `loss` and `step` are given
        self.parameters = list(self.core.parameters())  # those that the current step may train
        self.optimizers = self._build_optimizers()
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=trainer.precision == "fp16")
        self.extra = dict(self.trainable.state(self.model))
        self.first_switches = switches_of(self.core)
        self.metrics = self._build_metrics()
        if ranks.rank:
            randomness.seed_all(derive_seed("rank", experiment.seed, ranks.rank))
        self.random = randomness.capture(ranks.device)

        self.has_batch_norm = has_batch_norm(self.model)
        self.stages = self.stage_plan(experiment, workload, self.has_batch_norm)
        self.order = self.stages.planned[0].order
        self.batch_key = workload, self.order  # fused runs with the same key get the same batches
        self.timeline = self.stages.timeline
        self.speed_measured_at = time.perf_counter(), 0  # the time and the step at which speed was last measured
        if experiment.inference and not self.timeline.predictions:
            self.notes.append(
                f"No predictions are written: inference starts after the last step, {self.timeline.total}."
            )
        self.schedules = {
            name: Schedule(experiment, optimizer, self.timeline)
            for name, optimizer in self.optimizers.items()
            if experiment.lr_scheduler
        }

    @property
    def networks(self) -> dict[str, nn.Module]:
        """The model, and the trainable's own modules, such as a teacher; by the names that its code has for them."""
        helpers = {f"self.{name}": one for name, one in vars(self.trainable).items() if isinstance(one, nn.Module)}
        return {"model": self.core} | helpers

    def batches(self) -> Iterator[MicroBatches]:
        """One item for each step, from the current one on."""
        return data_batches(self)

    def optimizers_for(self, name: str) -> list[Optimizer]:
        """Those that `update(loss, name)` steps."""
        if name not in self.optimizers:
            raise KeyError(f"parameters() names no optimizer '{name}'. {suggest(name, self.optimizers)}")
        return [self.optimizers[name]]

    def record_loss(self, output: Output, samples: int, name: str) -> None:
        self.means.add_output(output, samples, name)

    def after_backward(self, optimizer: str) -> None:
        """The parameters hold this step's gradients, before any clipping."""

    def after_step(self, metrics: dict[str, float] | None) -> None:
        """`metrics` are given if the step was validated."""
        for schedule in self.schedules.values():
            schedule.advance(self.progress.step, metrics)

    def rate_factor(self, step: int) -> float:
        """What every learning rate is multiplied by in a step, on top of its schedule."""
        return 1.0

    def select_source(self, name: str) -> Mapping[str, Any]:
        """Makes the model ready for one source's held-out data. Returns the metrics to score it with."""
        return self.metrics

    def derived_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        """Further metrics that follow from a validation's."""
        return {}

    def facts(self, job: Job) -> dict[str, Any]:
        """For the journal and the report."""
        parameter_count = sum(parameter.numel() for parameter in self.model.parameters())
        return {"total_steps": self.timeline.total, "parameter_count": parameter_count}

    def new_side_files(self) -> Iterator[tuple[str, bytes]]:
        """The files that the next checkpoint needs beside it, and that no earlier one has written."""
        return iter(())

    def side_files(self) -> list[str]:
        """All that it needs. Call this after `new_side_files`."""
        return []

    def _wrap(self, core: nn.Module) -> nn.Module:
        return core

    def _build_optimizers(self) -> dict[str, Optimizer]:
        return build_optimizers(self.experiment, self.model, self.trainable.parameters(self.model))

    def _build_metrics(self) -> dict[str, Any]:
        return metrics_on(self.ranks.device, self.trainable, self.workload.splits)

    def _share_frozen(self, model: nn.Module) -> nn.Module:
        self.frozen.share(model, self.ranks.device if self.ranks.size == 1 else None)  # DDP writes to every weight
        return model

    def _build_model(self, shards: bool) -> nn.Module:
        trainer, device = self.experiment.trainer, self.ranks.device

        def place(model: nn.Module) -> nn.Module:
            # A model to shard may not fit on one device, and goes there in parts.
            return with_own_memory(model) if shards else with_own_memory(self._share_frozen(model)).to(device)

        model = build_model(self.trainable, self.experiment.model, self.workload.splits, device, place)
        self.workload.require_same_collate(self.trainable)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            if not self.has_static_step:
                raise SettingError("trainable", "has Tasks or actors, so its modules need sizes and can't be lazy.")
            first = next(Order(len(self.workload.splits.train), 2, 0, shuffle=False).draws(0, 1))
            [(batch, _)] = next(load(self.workload.fetcher("train", device), [[first]], device))
            with evaluating(model):
                self.trainable.loss(model, batch)
        if trainer.init:
            weights.initialise(model, trainer.init)
        if trainer.pretrained:
            info = self.workload.splits.info
            self.notes.append(weights.load_whole_model(model, trainer.pretrained, self.trainable, info))
        if trainer.activation_checkpointing:
            checkpoint_activations(model)
        if self.ranks.size > 1:
            synchronise_batch_norm(model)
        if auxiliary := self.experiment.resources.auxiliary:
            module = named_module("resources.auxiliary.module", model, auxiliary.module)
            place_on_device(module, self.ranks.auxiliary or device, device)
        return model

    def training_metrics(self) -> dict[str, float]:
        """Means since they were last taken, and the rate of the step just made."""
        metrics = self.means.take(self.ranks)
        for name, optimizer in self._logged_optimizers().items():
            if (rate := optimizer.param_groups[0].get("lr")) is not None:
                metrics["lr" if name == "main" else f"{name}_lr"] = float(rate) * self.rate_factor(self.progress.step)
        since, step = self.speed_measured_at
        metrics |= self._progress_metrics(step, time.perf_counter() - since)
        return {f"train/{name}": value for name, value in metrics.items()}

    def _logged_optimizers(self) -> dict[str, Optimizer]:
        return self.optimizers

    def _progress_metrics(self, since_step: int, seconds: float) -> dict[str, float]:
        if not (tokens := self.stages.tokens_by(self.progress.step)):
            return {}
        return {"tokens": tokens, "tokens_per_second": (tokens - (self.stages.tokens_by(since_step) or 0)) / seconds}

    def restart_clock(self) -> None:
        self.speed_measured_at = time.perf_counter(), self.progress.step

    def log(self, metrics: dict[str, float]) -> None:
        step = self.progress.step
        self.report.rows.append(Row(step, self.timeline.epoch(step), time.time(), metrics))

    def record_validation(self, metrics: dict[str, float]) -> None:
        """Takes in a validation's metrics, and ends the run if it has diverged, stalled or finished."""
        objective, trainer, progress = self.experiment.objective, self.experiment.trainer, self.progress
        for name in ("val/loss", objective.metric):
            if not math.isfinite(metrics.get(name, 0.0)):
                self.report.ended, self.report.diverged = "failed", True
                self.report.error = f"{name} is {metrics[name]} at step {progress.step}. Try a lower learning rate."
                return
        metrics |= self.derived_metrics(metrics)
        self.require_metrics(metrics)
        self.report.validation = progress.validations
        cost = objective.cost(metrics[objective.metric])
        improved = cost < progress.best_cost - trainer.min_delta
        progress.best_cost, progress.waited = (cost, 0) if improved else (progress.best_cost, progress.waited + 1)
        if plateau_metric := next((schedule.metric for schedule in self.schedules.values()), None):
            progress.plateau_history.append((progress.step, metrics[plateau_metric]))
        if self.is_over:
            self.report.ended = "finished"

    def require_metrics(self, available: Any) -> None:
        scheduler = self.experiment.lr_scheduler
        needed = {
            "objective.metric": self.experiment.objective.metric,
            "lr_scheduler.metric": scheduler and scheduler.metric,
        }
        further = enumerate(self.experiment.objective.also, start=1)
        needed |= {f"objective.{index}": goal.metric for index, goal in further if goal.metric != "parameter_count"}
        for key, name in needed.items():
            if name and name not in available:
                hint = self._why_not_validated(available)
                raise SettingError(key, f"'{name}' is not logged.{hint} {suggest(name, available)}")

    def _why_not_validated(self, available: Any) -> str:
        return "" if self.workload.sources_with("val") else " There is no validation data; set data.val."

    @property
    def is_over(self) -> bool:
        patience = self.experiment.trainer.patience or math.inf
        return self.progress.step >= self.timeline.total or self.progress.waited >= patience

    def state_dict(self) -> dict[str, Any]:
        """Every rank has to call this."""
        per_rank = self.ranks.gather({"random": self.random, "means": self.means.state_dict()})
        state = {
            "progress": dict(vars(self.progress)),
            "model": self.core.state_dict(),
            "switched": switched_since(self.first_switches, self.core),
            "optimizers": {name: optimizer_state(optimizer) for name, optimizer in self.optimizers.items()},
            "schedules": {name: schedule.state_dict() for name, schedule in self.schedules.items()},
            "scaler": self.scaler.state_dict(),
            "extra": {name: part.state_dict() for name, part in self.extra.items()},
            "iterables": {name: part.state_dict() for name, part in self.workload.iterables.items()},
            "ranks": per_rank,
            **self.workload.facts(),
        }
        if any(map(has_modes, self.optimizers.values())):
            with evaluation_weights(self.optimizers.values()):
                state |= {"training_model": state["model"], "model": copy.deepcopy(state["model"])}
        if (evaluated := self.trainable.evaluation_model(self.model)) is not self.model:
            state["evaluation_model"] = evaluated.state_dict()
        return state

    def read_checkpoint(self, location: str) -> dict[str, Any]:
        """For `load`. It reads no frozen weight that the run has already, and no other rank's shard."""
        rank, ranks = (self.ranks.rank, self.ranks.size) if self.sharded else (0, 1)
        return checkpoints.load_ours(location, self.frozen.by_digest(), rank, ranks)

    def gathered(self) -> AbstractContextManager[Any]:
        """Goes around any use of the model outside a step."""
        return self.sharded.gathered() if self.sharded else nullcontext()

    def load_weights(self, state: dict[str, Any]) -> None:
        self.frozen.load_state_dict(
            self.core, self.sharded.sharded_weights(state["model"]) if self.sharded else state["model"]
        )
        for name, part in self.extra.items():
            part.load_state_dict(state["extra"][name])
        if "evaluation_model" in state:
            self.trainable.evaluation_model(self.model).load_state_dict(state["evaluation_model"])

    def load(self, state: dict[str, Any], location: str, from_other_run: bool = False) -> None:
        """With `from_other_run`, this run's optimizer settings and schedule replace those in the checkpoint."""
        self.progress = progress = Progress(**state["progress"])
        self.load_weights(state | {"model": state.get("training_model", state["model"])})
        set_switches(self.core, state.get("switched", {}))
        for name, schedule in self.schedules.items():
            if from_other_run:
                schedule.replay(progress.step, dict(progress.plateau_history))
            else:
                schedule.load_state_dict(state["schedules"][name])
        for name, optimizer in self.optimizers.items():
            saved_state = state["optimizers"][name]
            if self.sharded:
                saved_state = self.sharded.sharded_optimizer_state(optimizer, saved_state)
            load_optimizer_state(optimizer, saved_state, from_other_run)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        for name, iterable in self.workload.iterables.items():
            iterable.load_state_dict(state["iterables"].get(name, {}))
        saved, rank = state["ranks"], self.ranks.rank
        if len(saved) == self.ranks.size:
            self.means.load_state_dict(saved[rank]["means"])
        elif rank == 0:
            self.means.load_state_dict(combine([part["means"] for part in saved]))
        # A rank or a device that the checkpoint didn't have keeps its own fresh stream.
        self.random |= saved[rank]["random"] if rank < len(saved) else {}
