"""A module, an optimizer and a schedule for each task. Idle ones wait on the device, in memory or on disk."""

import tempfile
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from orchestration import devices
from orchestration.config.experiment import Experiment
from orchestration.data import randomness
from orchestration.data.order import derive_seed
from orchestration.training.checkpointing import checkpoints
from orchestration.training.model import weights
from orchestration.training.model.modes import set_switches, switched_since, switches_of
from orchestration.training.multitask.model import Multitask
from orchestration.training.multitask.optimizers import build_part_optimizer
from orchestration.training.multitask.task_order import TaskOrder
from orchestration.training.optim.optimizers import load_optimizer_state, move_state, optimizer_state
from orchestration.training.optim.schedules import Schedule
from orchestration.training.timeline import StageSteps, Timeline

_DEVICE_SHARE_FOR_HEADS = 0.1
_COPIES_OF_WEIGHTS = 3  # with Adam's two moments


@dataclass
class Head:
    module: nn.Module
    optimizer: torch.optim.Optimizer | None
    schedule: Schedule | None
    steps: int = 0
    validations: list[tuple[int, float]] = field(default_factory=list)  # its steps and its score, for its schedule

    def __post_init__(self) -> None:
        self.parameters, self.first_switches = list(self.module.parameters()), switches_of(self.module)
        self.nbytes = sum(tensor.nbytes for tensor in self.module.buffers()) + sum(
            parameter.nbytes * (_COPIES_OF_WEIGHTS if parameter.requires_grad else 1) for parameter in self.parameters
        )

    def encode(self) -> bytes:
        state = {
            "model": self.module.state_dict(),
            "switched": switched_since(self.first_switches, self.module),
            "optimizer": self.optimizer and optimizer_state(self.optimizer),
            "schedule": self.schedule and self.schedule.state_dict(),
        }
        return checkpoints.encode(state | {"steps": self.steps, "validations": self.validations})

    def load(self, state: dict[str, Any], from_other_run: bool = False) -> None:
        self.module.load_state_dict(state["model"])
        set_switches(self.module, state["switched"])
        self.steps, self.validations = state["steps"], state["validations"]
        if self.schedule and from_other_run:
            self.schedule.replay(self.steps, dict(self.validations), only_when_scored=True)
        elif self.schedule:
            self.schedule.load_state_dict(state["schedule"])
        if self.optimizer:
            load_optimizer_state(self.optimizer, state["optimizer"], from_other_run)

    def move(self, device: torch.device) -> None:
        self.module.to(device)  # in place, so the optimizer still has its parameters
        if self.optimizer:
            move_state(self.optimizer)


class Heads:
    def __init__(
        self,
        experiment: Experiment,
        model: Multitask,
        task_order: TaskOrder,
        build: Callable[[str], nn.Module],
        device: torch.device,
    ) -> None:
        self.experiment, self.model, self.build, self.device = experiment, model, build, device
        self.names = task_order.names
        planned = zip(task_order.steps_of_each(task_order.total), task_order.orders, strict=True)
        self.stage_steps = {
            name: StageSteps(0, max(1, steps), order.steps_per_epoch)
            for name, (steps, order) in zip(self.names, planned, strict=True)
        }
        self.in_memory: OrderedDict[str, Head] = OrderedDict()  # the longest idle first
        self.bytes_in_memory = 0
        self.on_device: OrderedDict[str, Head] = OrderedDict()  # those of `in_memory` that are on a GPU
        self.device_room = 0 if device == devices.CPU else _DEVICE_SHARE_FOR_HEADS * devices.free_memory(device)
        self.on_disk: set[str] = set()  # those whose file in `scratch` is up to date
        self.scratch: tempfile.TemporaryDirectory[str] | None = None
        self.saved_as: dict[str, str] = {}  # those that haven't changed since a checkpoint
        self.unvalidated: set[str] = set()
        self.current = self._fetch(self.names[0])
        self._attach(self.names[0])

    def select(self, name: str) -> None:
        if name == self.model.task:
            return
        for parameter in self.current.parameters:
            parameter.grad = None
        self.current = self._fetch(name)
        self._attach(name)
        while self.bytes_in_memory - self.current.nbytes > self.experiment.tasks.memory:
            self._put_on_disk(*self.in_memory.popitem(last=False))

    def train(self, name: str) -> None:
        """Call this before each step."""
        self.select(name)
        self.trained = name
        if self.current.optimizer is not None:
            self.current.steps += 1
            self._mark_changed()
            self.unvalidated.add(name)

    def after_step(self, metrics: Mapping[str, float] | None) -> None:
        """With the metrics, if the step was validated."""
        if self.current.schedule and self.current.schedule.interval != "validation":
            self.select(self.trained)
            self.current.schedule.advance(self.current.steps, None)
            self._mark_changed()
        elif metrics:
            self._after_validation(metrics)

    def _after_validation(self, metrics: Mapping[str, float]) -> None:
        """A schedule that waits for validations follows its own task's score, and stands still while that is idle."""
        trained, self.unvalidated = sorted(self.unvalidated), set()
        for name in trained if self.current.schedule and self.current.schedule.interval == "validation" else ():
            self.select(name)
            assert self.current.schedule
            split, _, metric = (self.current.schedule.metric or "").partition("/")
            score = metrics.get(f"{split}/{name}/{metric}", metrics.get(f"{split}/{metric}", 0.0))
            self.current.schedule.move(score)
            self.current.validations.append((self.current.steps, score))
            self._mark_changed()

    def take_changed(self) -> Iterator[tuple[str, bytes]]:
        """New files for the heads that need them. Afterwards `saved_as` names every head's."""
        for name in (name for name in self.names if name not in self.saved_as):
            self.saved_as[name] = f"head-{uuid.uuid4().hex[:16]}.pt"
            if name in self.on_disk:
                yield self.saved_as[name], self._file(name).read_bytes()
            else:
                yield self.saved_as[name], (self.in_memory.get(name) or self._new(name)).encode()

    def state_dict(self) -> dict[str, Any]:
        return {"files": dict(self.saved_as), "unvalidated": sorted(self.unvalidated)}

    def load(self, state: dict[str, Any], location: str, from_other_run: bool) -> None:
        """From the files beside a checkpoint."""
        for name in self.names:
            self.select(name)
            self.current.load(checkpoints.load_head(location, state["files"][name]), from_other_run)
            self._mark_changed()
        self.unvalidated = set(state["unvalidated"])
        self.saved_as = {} if from_other_run else dict(state["files"])

    def _attach(self, name: str) -> None:
        self.model.set_task(name, self.current.module)
        if self.device == devices.CPU:
            return
        if name not in self.on_device:
            # A move waits for the GPU, so heads stay there for as long as they fit.
            while sum(head.nbytes for head in self.on_device.values()) > self.device_room:
                self.on_device.popitem(last=False)[1].move(devices.CPU)
            self.current.move(self.device)
            self.on_device[name] = self.current
        self.on_device.move_to_end(name)

    def _fetch(self, name: str) -> Head:
        if name not in self.in_memory:
            self.in_memory[name] = head = self._new(name)
            self.bytes_in_memory += head.nbytes
            if name in self.on_disk:
                head.load(checkpoints.load(str(self._file(name))))
        self.in_memory.move_to_end(name)
        return self.in_memory[name]

    def _new(self, name: str) -> Head:
        """Its first weights depend on the seed and its name alone."""
        experiment = self.experiment
        with randomness.preserved(self.device):
            randomness.seed_all(derive_seed("head", experiment.seed, name))
            module = self.build(name)
        if experiment.tasks.freeze == "heads":
            weights.freeze(module)
        optimizer = build_part_optimizer(experiment, "head", module)
        if not (optimizer and experiment.lr_scheduler):
            return Head(module, optimizer, None)
        return Head(
            module, optimizer, Schedule(experiment, optimizer, Timeline.of(experiment, [self.stage_steps[name]]))
        )

    def _mark_changed(self) -> None:
        self.saved_as.pop(self.model.task, None)
        self.on_disk.discard(self.model.task)

    def _put_on_disk(self, name: str, head: Head) -> None:
        self.bytes_in_memory -= head.nbytes
        self.on_device.pop(name, None)
        if name not in self.on_disk:
            self._file(name).write_bytes(head.encode())
            self.on_disk.add(name)

    def _file(self, name: str) -> Path:
        self.scratch = self.scratch or tempfile.TemporaryDirectory(prefix="orchestration-heads-")
        return Path(self.scratch.name, f"{self.names.index(name)}.pt")
