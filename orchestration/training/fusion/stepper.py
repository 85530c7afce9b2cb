"""One optimizer step of several runs at once. Between validations, their true state is here."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from orchestration import devices
from orchestration.data.transfer import shapes_of
from orchestration.training.fusion.forward import FusedForward
from orchestration.training.fusion.masks import Masks
from orchestration.training.fusion.replay import record
from orchestration.training.fusion.stacks import make_blocks
from orchestration.training.fusion.tracing import CannotFuse, Dropout
from orchestration.training.gpu.cuda_graphs import StepGraphs, may_use_graphs
from orchestration.training.model.tensors import place_of
from orchestration.training.profiling import stopwatch
from orchestration.training.run import Run

_STEPS_THAT_REPAY_A_RECORDING = 150

_Result = tuple[dict[str, Tensor], list[Tensor]]  # logged values by name, and each block's gradients


class FusedStepper:
    def __init__(self, runs: list[Run], dropouts: list[list[Dropout]], trained: set[str]) -> None:
        self.runs = runs
        first, device = runs[0], runs[0].ranks.device
        self.masks = Masks(runs, dropouts)
        self.forward = FusedForward(first, self.masks)
        self.blocks = make_blocks(runs, trained)
        self.leaves = {name: leaf for block in self.blocks for name, leaf in block.leaves.items()}
        self.buffers = _stack([dict(run.model.named_buffers()) for run in runs])
        stacked = [name for name, _ in first.model.named_parameters() if name not in trained]
        stacked = [name for name in stacked if not _is_common(runs, name)]  # the rest stay the first member's own
        frozen = [{name: run.model.get_parameter(name) for name in stacked} for run in runs]
        self.tensors = self.leaves | self.buffers | _stack(frozen)
        self.idle = [name for name, parameter in frozen[0].items() if parameter.requires_grad]  # so far
        for name in self.idle:
            self.tensors[name].requires_grad_()
        self.sums: dict[str, Tensor] = {}  # of each logged value, and as "" of their weights
        self.recordings: dict[Any, Callable[[Any], _Result] | None] = {}  # by the batch's shapes
        weights = list(self.tensors.values())
        self.graphs = StepGraphs(first, weights, self.masks.generators) if may_use_graphs(first) else None
        self.batch_size = min(first.order.batch_size, first.order.samples)
        self.steps_left = first.timeline.total - first.progress.step

        def limits(name: str) -> Tensor | None:
            given = [getattr(run.experiment.trainer, name) for run in runs]
            return torch.tensor([limit or math.inf for limit in given], device=device)[:, None] if any(given) else None

        self.clip_value, self.clip_norm = limits("clip_value"), limits("clip_norm")
        workers = first.experiment.trainer.loader_workers
        self.batches = {
            (workload, order): first.load_batches(
                workload.fetcher("train", device),
                ([draw] for draw in order.draws(first.progress.step, first.timeline.total)),
                device,
                workers,
            )
            for workload, order in dict.fromkeys(run.batch_key for run in runs)
        }

    def take_step(self) -> None:
        batches = {batch_key: next(batches)[0] for batch_key, batches in self.batches.items()}
        stopwatch.lap("data")
        self.learn_from(batches)

    def learn_from(self, batches: dict[Any, tuple[Any, int]]) -> None:
        """Takes a batch and its size for each of the members' batch keys."""
        batch, samples = self._joined(batches)
        logged, gradients = self.graphs(self._eager_step, batch) if self.graphs else self._replayed_step(batch, samples)
        for block, gradient in zip(self.blocks, gradients, strict=True):
            block.update(gradient)

        if not self.sums:
            self.sums = {name: torch.zeros_like(logged["loss"], dtype=torch.float64) for name in ("", *logged)}
        weight = logged.get("")
        self.sums[""] += samples if weight is None else weight
        for name in filter(None, logged):
            if weight is None:
                self.sums[name].add_(logged[name], alpha=samples)
            else:
                self.sums[name] += torch.where(weight != 0, logged[name].double() * weight, 0)

    def gradients(self, batches: dict[Any, tuple[Any, int]]) -> tuple[Tensor, dict[str, Tensor]]:
        """Each member's loss and gradients, with no update."""
        logged, gradients = self._backward(self.tensors, self._joined(batches)[0], None)
        return logged["loss"], gradients

    def sync_means(self) -> None:
        sums = {name: values.tolist() for name, values in self.sums.items()}
        for member, weight in enumerate(sums.pop("", [])):
            for name, totals in sums.items():
                self.runs[member].means.add(name, totals[member] / (weight or 1), weight)
        self.sums = {}

    def sync_state(self) -> None:
        self.sync_means()
        for block in self.blocks:
            block.write_back()
        if self.graphs:
            self.graphs.expect_other_code()
        for member, run in enumerate(self.runs):
            run.random[run.ranks.device.type] = self.masks.of_member[member].generator.get_state()
            for name, stacked in self.buffers.items():
                run.model.get_buffer(name).copy_(stacked[member])

    def _joined(self, batches: dict[Any, tuple[Any, int]]) -> tuple[Any, int]:
        batch, samples = next(iter(batches.values()))
        return default_collate([batches[run.batch_key][0] for run in self.runs]) if len(batches) > 1 else batch, samples

    def _backward(
        self, tensors: dict[str, Tensor], batch: Any, masks: list[Tensor] | None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        losses, logged = self.forward(tensors, batch, len(self.batches) == 1, masks)
        names = [*self.leaves, *self.idle]
        each = torch.autograd.grad(losses.sum(), [tensors[name] for name in names], allow_unused=True)
        gradients = {name: gradient for name, gradient in zip(names, each, strict=True) if gradient is not None}
        if gradients.keys() != self.leaves.keys():
            raise CannotFuse("which parameters get gradients depends on the batch")
        return {"loss": losses.detach()} | logged, gradients

    def _step(self, tensors: dict[str, Tensor], batch: Any, masks: list[Tensor] | None) -> _Result:
        logged, gradients = self._backward(tensors, batch, masks)
        joined = [block.join(gradients) for block in self.blocks]
        if self.clip_value is not None:
            joined = [part.clamp(-self.clip_value, self.clip_value).to(part.dtype) for part in joined]
        if self.clip_norm is not None:
            norms = torch.stack([part.norm(dim=1) for part in joined], 1).norm(dim=1, keepdim=True)
            shrink = (self.clip_norm / (norms + 1e-6)).clamp(max=1)
            joined = [(part * shrink).to(part.dtype) for part in joined]
        return logged, joined

    def _eager_step(self, batch: Any) -> _Result:
        return self._step(self.tensors, batch, None)

    def _replayed_step(self, batch: Any, samples: int) -> _Result:
        """What a CUDA graph is to a GPU, a recording of the step's operations is to the CPU."""
        shapes = shapes_of(batch) if self.masks.device == devices.CPU else None
        replay = self.recordings.get(shapes)
        result = replay(batch) if replay else self._eager_step(batch)
        # An epoch's short last batch isn't worth recording, and nor are batches whose shapes keep changing.
        is_usual = samples == self.batch_size and len(self.recordings) < 2
        if shapes and shapes not in self.recordings and is_usual and self.steps_left > _STEPS_THAT_REPAY_A_RECORDING:
            self.recordings[shapes] = self._record(batch)
        return result

    def _record(self, batch: Any) -> Callable[[Any], _Result] | None:
        """Call this after an ordinary step on the batch, which shows what masks it needs."""
        if self.forward.reads_values:
            return None
        requests = self.forward.requests
        spare = self.tensors | {name: buffer.clone() for name, buffer in self.buffers.items()}
        states = [generator.get_state() for generator in self.masks.generators]
        recording = record(self._step, spare, copy.deepcopy(batch), [self.masks.draw(request) for request in requests])
        for generator, state in zip(self.masks.generators, states, strict=True):
            generator.set_state(state)
        tensors, masks = self.tensors, self.masks  # without `self`, so that no cycle keeps the memory
        return recording and (lambda batch: recording(tensors, batch, [masks.draw(request) for request in requests]))


def _is_common(runs: list[Run], name: str) -> bool:
    """Whether all members have one and the same frozen weight."""
    weights = {run: run.model.get_parameter(name) for run in runs}
    are_shared = all(run.frozen.is_shared(one) and not one.requires_grad for run, one in weights.items())
    return are_shared and len(set(map(place_of, weights.values()))) == 1


def _stack(members: list[dict[str, Any]]) -> dict[str, Tensor]:
    return {name: torch.stack([member[name].detach() for member in members]) for name in members[0]}
