"""One optimizer step of several runs at once. Between validations, their true state is here."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from orchestration.data.batches import load
from orchestration.training.fusion.forward import FusedForward
from orchestration.training.fusion.stacks import make_blocks
from orchestration.training.fusion.tracing import Dropout
from orchestration.training.run import Run

_MAX_PENDING = 512


class FusedStepper:
    def __init__(self, runs: list[Run], dropouts: list[list[Dropout]], trained: set[str]) -> None:
        self.runs = runs
        first, device = runs[0], runs[0].ranks.device
        self.forward = FusedForward(runs, dropouts)
        self.blocks = make_blocks(runs, trained)
        self.leaves = {name: leaf for block in self.blocks for name, leaf in block.leaves.items()}
        self.buffers = _stack([dict(run.model.named_buffers()) for run in runs])
        frozen = [{name: p for name, p in run.model.named_parameters() if name not in trained} for run in runs]
        self.tensors = self.leaves | self.buffers | _stack(frozen)
        self.pending: list[tuple[dict[str, Tensor], Any]] = []

        def limits(name: str) -> Tensor | None:
            given = [getattr(run.experiment.trainer, name) for run in runs]
            return torch.tensor([limit or math.inf for limit in given], device=device)[:, None] if any(given) else None

        self.clip_value, self.clip_norm = limits("clip_value"), limits("clip_norm")
        fetcher, workers = first.workload.fetchers["train"], first.experiment.trainer.loader_workers
        self.batches = {
            order: load(
                fetcher, ([draw] for draw in order.draws(first.progress.step, first.timeline.total)), device, workers
            )
            for order, first in {run.order: run for run in runs}.items()
        }

    def take_step(self) -> None:
        self.learn_from({order: next(batches)[0] for order, batches in self.batches.items()})

    def learn_from(self, batches: dict[Any, tuple[Any, int]]) -> None:
        _, gradients = self.backward(batches)
        joined = [block.join(gradients) for block in self.blocks]
        if self.clip_value is not None:
            joined = [part.clamp(-self.clip_value, self.clip_value).to(part.dtype) for part in joined]
        if self.clip_norm is not None:
            norms = torch.stack([part.norm(dim=1) for part in joined], 1).norm(dim=1, keepdim=True)
            shrink = (self.clip_norm / (norms + 1e-6)).clamp(max=1)
            joined = [(part * shrink).to(part.dtype) for part in joined]
        for block, part in zip(self.blocks, joined, strict=True):
            block.update(part)
        if len(self.pending) >= _MAX_PENDING:
            self.settle_means()

    def backward(self, batches: dict[Any, tuple[Any, int]]) -> tuple[Tensor, dict[str, Tensor]]:
        """Each member's loss and gradients, given a batch and its size for each sample order."""
        batch, samples = next(iter(batches.values()))
        if len(batches) > 1:
            batch = default_collate([batches[run.order][0] for run in self.runs])
        losses, logged = self.forward(self.tensors, batch, batch_is_shared=len(batches) == 1)
        weight = logged.pop("", samples)
        self.pending.append(({"loss": losses.detach()} | logged, weight))
        gradients = torch.autograd.grad(losses.sum(), list(self.leaves.values()))
        return losses.detach(), dict(zip(self.leaves, gradients, strict=True))

    def settle_means(self) -> None:
        for name in self.pending[0][0] if self.pending else ():
            values = torch.stack([logged[name] for logged, _ in self.pending]).double()
            given = [weight for _, weight in self.pending]
            weights = torch.stack(given) if isinstance(given[0], Tensor) else torch.tensor(given)[:, None]
            weights = weights.to(values).expand_as(values)
            totals = torch.where(weights != 0, values * weights, 0).sum(0)
            for run, total, weight in zip(self.runs, totals.tolist(), weights.sum(0).tolist(), strict=True):
                run.means.add(name, total / (weight or 1), weight)
        self.pending = []

    def settle(self) -> None:
        self.settle_means()
        for block in self.blocks:
            block.write_back()
        for member, run in enumerate(self.runs):
            run.random[run.ranks.device.type] = self.forward.streams[self.forward.stream_of[member]].state
            for name, stacked in self.buffers.items():
                run.model.get_buffer(name).copy_(stacked[member])


def _stack(members: list[dict[str, Any]]) -> dict[str, Tensor]:
    return {name: torch.stack([own[name].detach() for own in members]) for name in members[0]}
