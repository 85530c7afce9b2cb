"""One optimizer step of one model, on any number of ranks."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from orchestration.data import randomness
from orchestration.data.batches import load
from orchestration.data.order import Draw
from orchestration.errors import suggest
from orchestration.training.modes import autocast
from orchestration.training.profiling import stopwatch
from orchestration.training.run import Run
from orchestration.training.trainable import LossFunction, Output, as_output


def precision(run: Run) -> Callable[[], AbstractContextManager[Any]]:
    return autocast(run.experiment.trainer.precision, run.ranks.device)


def _for_clipping(parameter: nn.Parameter) -> torch.Tensor:
    """torch can't clip a sparse gradient, but it can clip its values in place."""
    if parameter.grad is None or not parameter.grad.is_sparse:
        return parameter
    parameter.grad = parameter.grad.coalesce()
    holder = torch.empty_like(parameter.grad.values())
    holder.grad = parameter.grad.values()
    return holder


class LossModule(nn.Module):
    """Makes a loss function a module's forward, so that DDP sees every way in which it uses the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, loss: LossFunction, batch: Any) -> Output:
        return as_output(loss(self.model, batch))


class SingleStepper:
    """Steps one run. It is also the `update` that the trainable's `step` calls."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.step = run.progress.step
        self.trainer = run.experiment.trainer
        self.precision = precision(run)
        self.parameters = self.shared_parameters = list(run.core.parameters())
        self.turn_end = 0
        module = LossModule(run.model)
        self.ddp = (
            DistributedDataParallel(module, find_unused_parameters=True)
            if run.ranks.size > 1 and not run.heads
            else None
        )
        self.unknown_to_ddp = [parameter for parameter in self.parameters if not parameter.requires_grad]
        self.forward = self.ddp or module.forward
        if self.trainer.compile:
            self.forward = torch.compile(self.forward)
        self.shares: list[list[float]] = []
        fetcher = run.workload.fetcher("train", run.ranks.device)
        loaders = 0 if run.crew else self.trainer.loader_workers
        self.batches = load(fetcher, self._own_draws(), run.ranks.device, loaders)
        randomness.restore(run.random, run.ranks.device)

    def take_step(self) -> None:
        self.step = self.run.progress.step
        if crew := self.run.crew:
            experiences = crew.experiences(self.step, self.run.means)
            self.micro_batches = [(one, 1 / len(experiences)) for one in experiences]
        else:
            self.micro_batches = list(zip(next(self.batches), self.shares.pop(0), strict=True))
        stopwatch.lap("data")
        heads, rotation = self.run.heads, self.run.course.rotation
        if heads and rotation:
            if self.step >= self.turn_end:
                self.task, self.turn_end = rotation.turn(self.step)
            heads.train(self.task)
            self.parameters = self.shared_parameters + heads.current.parameters
        self.run.trainable.step(self.run.model, self)

    def settle_means(self) -> None:
        """They are the run's own already."""

    def settle(self) -> None:
        self.run.random = randomness.capture(self.run.ranks.device)

    def __call__(self, loss: LossFunction, optimizer: str = "main") -> None:
        run = self.run
        if optimizer not in run.optimizers and not (run.heads and optimizer == "main"):
            raise KeyError(f"parameters() names no optimizer '{optimizer}'. {suggest(optimizer, run.optimizers)}")
        for parameter in self.parameters:
            parameter.grad = None
        counted = []
        for index, ((batch, samples), share) in enumerate(self.micro_batches, start=1):
            is_last = index == len(self.micro_batches)
            with self.ddp.no_sync() if self.ddp and not is_last else nullcontext():
                with self.precision():
                    output = self.forward(loss, batch)
                weight: Any = share
                if output.weight is not None and (run.ranks.size > 1 or len(self.micro_batches) > 1):
                    weight = share * output.weight / samples
                    counted.append(weight)
                run.scaler.scale(output.loss * weight if counted or share != 1 else output.loss).backward()
            if share:
                run.means.add_output(output, samples, "loss" if optimizer == "main" else f"{optimizer}_loss")
                if run.heads:
                    run.means.add(f"{self.task}/loss", output.loss, samples if output.weight is None else output.weight)
        # DDP is tied to the parameters that were trainable when it was made.
        run.ranks.average_gradients(self.parameters if run.heads else self.unknown_to_ddp)
        if counted:
            self._divide_gradients_by_mean(sum(counted))
        if run.crew and optimizer == next(iter(run.optimizers)):
            run.crew.note_gradient()
        self._apply_gradients(
            list(filter(None, [run.optimizers.get(optimizer), run.heads.current.optimizer if run.heads else None]))
        )

    def _divide_gradients_by_mean(self, weight: Any) -> None:
        """A loss over tokens, say, learns the whole batch's count only after all of its parts have run."""
        ranks = self.run.ranks
        mean = ranks.add_up(torch.as_tensor(weight, dtype=torch.float32, device=ranks.device).clone()) / ranks.size
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad /= torch.where(mean > 0, mean, 1)

    def _apply_gradients(self, optimizers: list[torch.optim.Optimizer]) -> None:
        scaler, trainer = self.run.scaler, self.trainer
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if trainer.clip_norm or trainer.clip_value:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            own = [_for_clipping(parameter) for group in groups for parameter in group["params"]]
            if trainer.clip_value:
                nn.utils.clip_grad_value_(own, trainer.clip_value)
            if trainer.clip_norm:
                nn.utils.clip_grad_norm_(own, trainer.clip_norm)
        factor = self.run.rate_factor(self.step + 1)
        scheduled = [(group, group["lr"]) for group in groups] if factor != 1 else []
        for group, rate in scheduled:
            group["lr"] = rate * factor
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        for group, rate in scheduled:  # the scheduler's own reckoning knows nothing of stages
            group["lr"] = rate

    def _own_draws(self) -> Iterator[list[Draw]]:
        """This rank's micro-batches. Each one's share of the loss joins `shares`; DDP averages over ranks."""
        ranks, pieces = self.run.ranks, self.trainer.micro_batches
        for draw in self.run.course.draws(self.step, self.run.timeline.total):
            if ranks.size == pieces == 1:
                self.shares.append([1.0])
                yield [draw]
                continue
            own = draw.pieces(ranks.size)[ranks.rank]
            fewest = 2 if self.run.has_batch_norm else 1
            parts = own.pieces(max(1, min(pieces, len(own.rows) // fewest)))
            self.shares.append([len(part.rows) * ranks.size / len(draw.rows) for part in parts])
            if len(own.rows) < fewest:
                # A rank with no rows still has to take part, and batch norm needs two; copies weigh nothing more.
                parts = [Draw((own if len(own.rows) else draw).rows[:1].repeat(fewest), own.seed)]
            yield parts
