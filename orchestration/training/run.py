"""Everything that one trial carries from step to step, and so everything that a checkpoint holds."""

import copy
import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from orchestration.config.experiment import Experiment
from orchestration.data import randomness
from orchestration.data.batches import load
from orchestration.data.order import Order, derive_seed
from orchestration.errors import InputError, SettingError, suggest
from orchestration.messages import News, Row, RunId
from orchestration.training import weights
from orchestration.training.acting.checks import has_evaluator
from orchestration.training.acting.crew import Crew
from orchestration.training.course import Course
from orchestration.training.distributed import synchronise_batch_norm
from orchestration.training.head_donors import HeadDonors
from orchestration.training.heads import Heads
from orchestration.training.means import Means, combine
from orchestration.training.modes import (
    evaluating,
    for_training,
    noting_eval_calls,
    set_switches,
    switched_since,
    switches_of,
)
from orchestration.training.optimizer_modes import evaluation_weights, has_modes
from orchestration.training.optimizers import (
    build_optimizers,
    build_part_optimizer,
    check_part_optimizers,
    load_optimizer_state,
    optimizer_state,
)
from orchestration.training.ownership import as_its_own, is_tied_to
from orchestration.training.parts import has_batch_norm, named_module, set_apart
from orchestration.training.ranks import Ranks
from orchestration.training.rotation import forgetting
from orchestration.training.schedules import Schedule
from orchestration.training.trainable import Multitask, build_model, metrics_on
from orchestration.training.workload import Workload

WEIGHTS = ("model", "extra", "evaluation_model", "acting_at")  # the parts of a checkpoint that validation needs


@dataclass
class Progress:
    step: int = 0
    validations: int = 0
    best_cost: float = math.inf  # as patience sees it: a gain below min_delta doesn't count
    waited: int = 0
    peaks: dict[str, float] = field(default_factory=dict)  # the best cost of each task whose turn has ended
    plateau_history: list[tuple[int, float]] = field(default_factory=list)


class Run:
    def __init__(
        self, run: RunId, experiment: Experiment, workload: Workload, ranks: Ranks, channels_last: bool = False
    ) -> None:
        self.experiment = experiment
        self.workload = workload
        self.ranks = ranks
        self.id = run
        self.news = News(run)
        self.notes: list[str] = []
        self.provenance: dict[str, Any] = {}
        self.progress = Progress()
        self.means = Means()
        trainer = experiment.trainer

        randomness.seed_all(experiment.seed)
        self.trainable = workload.new_trainable()
        self.core = self._build_model()  # with tasks, the part that they share
        self.model = Multitask(self.core) if workload.tasks else self.core
        for module in self.model.modules() if channels_last else ():
            if isinstance(module, nn.Conv2d | nn.ConvTranspose2d | nn.Conv3d | nn.ConvTranspose3d):
                layout = torch.channels_last if module.weight.dim() == 4 else torch.channels_last_3d
                module.to(memory_format=layout)
        if isinstance(self.model, Multitask):
            with randomness.preserved(ranks.device):  # one to look at; `Heads` makes those that train
                self.model.take_up("", self._new_head(next(iter(workload.tasks))))
            check_part_optimizers(experiment, self.model)
            if experiment.tasks.freeze == "shared":
                weights.freeze(self.core)
                if not list(self.model.head.parameters()):
                    raise SettingError(
                        "tasks.freeze", "leaves nothing to train, since a task has no head() with weights."
                    )
            shared = build_part_optimizer(experiment, "shared", self.core)
            self.optimizers = {"main": shared} if shared else {}
        else:
            self.optimizers = build_optimizers(experiment, self.model, self.trainable.parameters(self.model))
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=trainer.precision == "fp16")
        self.extra = dict(self.trainable.state(self.model))
        self.first_switches = switches_of(self.core)
        self.metrics = {} if workload.tasks else self.metrics_of(workload)
        if ranks.rank:
            randomness.seed_all(derive_seed("rank", experiment.seed, ranks.rank))
        self.random = randomness.capture(ranks.device)

        self.has_batch_norm = has_batch_norm(self.model)
        self.course = Course(experiment, workload, self.has_batch_norm)
        self.order = self.course.legs[0].order
        self.feed = workload, self.order  # without a curriculum, runs with the same feed see the same batches
        self.timeline = self.course.timeline
        self.clocked = time.perf_counter(), 0  # when tokens per second were last taken, and at which step
        if experiment.inference and not self.timeline.predictions:
            self.notes.append(
                f"No predictions are written: inference starts after the last step, {self.timeline.total}."
            )
        self.schedules = {
            name: Schedule(experiment, optimizer, self.timeline)
            for name, optimizer in self.optimizers.items()
            if experiment.lr_scheduler
        }
        if has_evaluator(experiment, workload) and any(schedule.metric for schedule in self.schedules.values()):
            problem = "needs each validation's score at once, and an evaluator's comes late."
            raise SettingError("lr_scheduler", f"{problem} Set trainer.evaluator to false.")
        self.crew = Crew(experiment, workload, self.trainable, self.model, ranks.device) if workload.acts else None
        self.heads: Heads | None = None
        self.donors = HeadDonors(experiment, workload, self.trainable)
        if trainer.pretrained and workload.tasks:
            with randomness.preserved(ranks.device):
                self.notes += self.donors.accounts(self._new_head)
        self.renew_heads()

    def renew_heads(self) -> None:
        if isinstance(self.model, Multitask) and self.course.rotation:
            self.heads = Heads(self.experiment, self.model, self.course.rotation, self._build_head, self.ranks.device)

    def metrics_of(self, source: Workload) -> dict[str, Any]:
        return metrics_on(self.ranks.device, self.trainable, source.splits)

    def _build_head(self, task: str) -> nn.Module:
        self.donors.load(task, head := self._new_head(task))
        return head

    def _new_head(self, task: str) -> nn.Module:
        with noting_eval_calls() as chosen:
            head = self.trainable.head(self.experiment.model, self.workload.tasks[task].splits)
        if is_tied_to(head, self.core):
            raise InputError(
                "A head can't hold weights of the shared module, since it comes and goes. Use them in loss()."
            )
        head = for_training(as_its_own(head), chosen)
        if self.experiment.trainer.init:
            weights.initialise(head, self.experiment.trainer.init)
        if self.ranks.size > 1:
            synchronise_batch_norm(head)
        return head

    def _build_model(self) -> nn.Module:
        trainer, device = self.experiment.trainer, self.ranks.device
        model = build_model(self.trainable, self.experiment.model, self.workload.splits, device)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            if self.workload.tasks or self.workload.acts:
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
        if self.ranks.size > 1:
            synchronise_batch_norm(model)
        if served := self.experiment.actors.server:
            named_module("actors.server", model, served)
        if auxiliary := self.experiment.resources.auxiliary:
            module = named_module("resources.auxiliary.module", model, auxiliary.module)
            set_apart(module, self.ranks.auxiliary or device, device)
        return model

    def training_metrics(self) -> dict[str, float]:
        """Means since they were last taken, and the rate of the step just made."""
        metrics = self.means.take(self.ranks)
        head = self.heads and self.heads.current.optimizer
        for name, optimizer in (self.optimizers | ({"head": head} if head else {})).items():
            if (rate := optimizer.param_groups[0].get("lr")) is not None:
                metrics["lr" if name == "main" else f"{name}_lr"] = float(rate) * self.rate_factor(self.progress.step)
        if self.experiment.curriculum:
            metrics["stage"] = self.course.legs.index(self.course.leg(self.progress.step))
        since, step = self.clocked
        if self.crew:
            made = (self.progress.step - step) * self.experiment.trainer.micro_batches
            metrics["experiences_per_second"] = made / (time.perf_counter() - since)
            metrics |= {f"psi/{name}": chance for name, chance in self.crew.chances.items()}
        elif tokens := self.course.tokens_by(self.progress.step):
            rate = (tokens - (self.course.tokens_by(step) or 0)) / (time.perf_counter() - since)
            metrics |= {"tokens": tokens, "tokens_per_second": rate}
        return {f"train/{name}": value for name, value in metrics.items()}

    def rate_factor(self, step: int) -> float:
        """A stage's rate takes the place of the optimizer's. Groups and the schedule keep their proportions."""
        own = self.course.changes_rate and self.course.leg(step).stage.lr
        return own / next(iter(self.optimizers.values())).defaults["lr"] if own else 1.0

    def restart_clock(self) -> None:
        self.clocked = time.perf_counter(), self.progress.step

    def log(self, metrics: dict[str, float]) -> None:
        step = self.progress.step
        self.news.rows.append(Row(step, self.timeline.epoch(step), time.time(), metrics))

    def judge(self, metrics: dict[str, float]) -> None:
        """Takes in a validation's metrics, and ends the run if it has diverged, stalled or finished."""
        objective, trainer, progress = self.experiment.objective, self.experiment.trainer, self.progress
        for name in ("val/loss", objective.metric):
            if not math.isfinite(metrics.get(name, 0.0)):
                self.news.ended, self.news.diverged = "failed", True
                self.news.error = f"{name} is {metrics[name]} at step {progress.step}. Try a lower learning rate."
                return
        if self.course.rotation and self.course.rotation.is_continual:
            metrics |= forgetting(self.course.rotation, objective, progress.step, metrics, progress.peaks)
        self.require_metrics(metrics)
        self.news.validation = progress.validations
        cost = objective.cost(metrics[objective.metric])
        improved = cost < progress.best_cost - trainer.min_delta
        progress.best_cost, progress.waited = (cost, 0) if improved else (progress.best_cost, progress.waited + 1)
        if plateau_metric := next((schedule.metric for schedule in self.schedules.values()), None):
            progress.plateau_history.append((progress.step, metrics[plateau_metric]))
        if self.is_over:
            self.news.ended = "finished"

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
                no_data = " There is no validation data; set data.val." * (not self.workload.sources_with("val"))
                if self.crew and not no_data and "val/loss" not in available:
                    no_data = " act() made no experience from the validation data; score that in an evaluate() method."
                raise SettingError(key, f"'{name}' is not logged.{no_data} {suggest(name, available)}")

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
            "heads": self.heads and self.heads.state_dict(),
            "actors": self.crew and self.crew.state_dict(),
            "acting_at": self.trainable.acting_at,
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

    def load_weights(self, state: dict[str, Any]) -> None:
        self.core.load_state_dict(state["model"])
        if self.crew:
            self.trainable.acting_at = state["acting_at"]
        for name, part in self.extra.items():
            part.load_state_dict(state["extra"][name])
        if "evaluation_model" in state:
            self.trainable.evaluation_model(self.model).load_state_dict(state["evaluation_model"])

    def load(self, state: dict[str, Any], location: str, under_own_rates: bool = False) -> None:
        """Under its own rates, this run's optimizer settings and schedule hold, as if they had from the start."""
        if self.heads:  # first, since a damaged head must leave the rest as it was
            self.heads.load(state["heads"], location, under_own_rates)
        self.progress = progress = Progress(**state["progress"])
        self.load_weights(state | {"model": state.get("training_model", state["model"])})
        set_switches(self.core, state.get("switched", {}))
        if self.crew:
            self.crew.load_state_dict(state["actors"])
        for name, schedule in self.schedules.items():
            if under_own_rates:
                schedule.replay(progress.step, dict(progress.plateau_history))
            else:
                schedule.load_state_dict(state["schedules"][name])
        for name, optimizer in self.optimizers.items():
            load_optimizer_state(optimizer, state["optimizers"][name], under_own_rates)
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
