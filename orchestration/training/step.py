"""One optimizer step of one model, on any number of ranks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from orchestration import devices
from orchestration.data import randomness
from orchestration.data.batches import load
from orchestration.data.order import Draw
from orchestration.data.transfer import tensors_in
from orchestration.errors import suggest
from orchestration.training.cuda_graphs import StepGraphs, may_use_graphs
from orchestration.training.distributed import DataParallel, ranks_in_step
from orchestration.training.modes import autocast
from orchestration.training.parts import has_cudnn_dropout
from orchestration.training.profiling import stopwatch
from orchestration.training.run import Run
from orchestration.training.trainable import LossFunction, Output, as_output, overrides

_MOST_SHAPES_TO_BENCHMARK = 8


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


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, torch.Tensor) else value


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
        self.ddp = DataParallel(module, run.ranks) if run.ranks.size > 1 and not run.heads else None
        self.unknown_to_ddp = [parameter for parameter in self.parameters if not parameter.requires_grad]
        self.forward = self.ddp.module if self.ddp else module.forward
        if self.trainer.compile:
            self.forward = torch.compile(self.forward)
        # A step of the trainable's own may change anything between two updates, and so may another task's turn.
        is_plain = not (run.heads or run.crew or overrides(run.trainable, "step"))
        is_one_pass = run.ranks.size == self.trainer.micro_batches == 1
        self.graphs = StepGraphs(run) if is_plain and is_one_pass and may_use_graphs(run) else None
        self.is_on_gpu = run.ranks.device != devices.CPU
        self.reseeds_cudnn = self.is_on_gpu and self.trainer.deterministic and has_cudnn_dropout(run.model)
        self.shapes_seen: set[Any] = set()
        self.shares: list[list[float]] = []
        fetcher = run.workload.fetcher("train", run.ranks.device)
        loaders = 0 if run.crew else self.trainer.loader_workers
        self.batches = load(fetcher, _draws_of_rank(run, self.step, self.shares), run.ranks.device, loaders)
        randomness.restore(run.random, run.ranks.device)

    def take_step(self) -> None:
        self.step = self.run.progress.step
        if crew := self.run.crew:
            experiences = crew.experiences(self.step, self.run.means)
            self.micro_batches = [(one, 1 / len(experiences)) for one in experiences]
        else:
            self.micro_batches = list(zip(next(self.batches), self.shares.pop(0), strict=True))
        stopwatch.lap("data")
        if self.is_on_gpu:
            self._prepare_cudnn()
        heads, rotation = self.run.heads, self.run.course.rotation
        if heads and rotation:
            if self.step >= self.turn_end:
                self.task, self.turn_end = rotation.turn(self.step)
            heads.train(self.task)
            self.parameters = self.shared_parameters + heads.current.parameters
        with ranks_in_step():
            self.run.trainable.step(self.run.model, self)

    def settle_means(self) -> None:
        """They are the run's own already."""

    def settle(self) -> None:
        self.run.random = randomness.capture(self.run.ranks.device)
        if self.graphs:
            self.graphs.expect_other_code()

    def __call__(self, loss: LossFunction, optimizer: str = "main") -> None:
        run = self.run
        if optimizer not in run.optimizers and not (run.heads and optimizer == "main"):
            raise KeyError(f"parameters() names no optimizer '{optimizer}'. {suggest(optimizer, run.optimizers)}")
        loss_name = "loss" if optimizer == "main" else f"{optimizer}_loss"
        if self.graphs:
            [((batch, samples), _)] = self.micro_batches
            output, gradients = self.graphs(functools.partial(self._one_pass, loss), batch)
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient
            run.means.add_output(output, samples, loss_name)
        else:
            self._accumulate_gradients(loss, loss_name)
        if run.crew and optimizer == next(iter(run.optimizers)):
            run.crew.note_gradient()
        self._apply_gradients(
            list(filter(None, [run.optimizers.get(optimizer), run.heads.current.optimizer if run.heads else None]))
        )

    def _prepare_cudnn(self) -> None:
        if torch.backends.cudnn.benchmark:  # it times every new shape, which pays only if shapes come again
            self.shapes_seen.add(tuple(tensor.shape for tensor in tensors_in(self.micro_batches[0])))
            torch.backends.cudnn.benchmark = len(self.shapes_seen) <= _MOST_SHAPES_TO_BENCHMARK
        if self.reseeds_cudnn:  # no checkpoint holds its dropout state, so each step takes a new one from the generator
            generator = randomness.torch_generator(self.run.ranks.device)
            generator.set_state(generator.get_state())

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _one_pass(self, loss: LossFunction, batch: Any) -> tuple[Output, list[torch.Tensor | None]]:
        """The part of a step that a CUDA graph can hold."""
        self._clear_gradients()
        with self.precision():
            output = self.forward(loss, batch)
        self.run.scaler.scale(output.loss).backward()
        detached = {name: _detached(value) for name, value in (output.log or {}).items()}
        logged = Output(output.loss.detach(), weight=_detached(output.weight), log=detached)
        return logged, [parameter.grad for parameter in self.parameters]

    def _accumulate_gradients(self, loss: LossFunction, loss_name: str) -> None:
        """Over micro-batches and ranks."""
        run, counted = self.run, []
        self._clear_gradients()
        for index, ((batch, samples), share) in enumerate(self.micro_batches, start=1):
            with self.ddp.micro_batch(is_last=index == len(self.micro_batches)) if self.ddp else nullcontext():
                with self.precision():
                    output = self.forward(loss, batch)
                weight: Any = share
                if output.weight is not None and (run.ranks.size > 1 or len(self.micro_batches) > 1):
                    weight = share * output.weight / samples
                    counted.append(weight)
                run.scaler.scale(output.loss * weight if counted or share != 1 else output.loss).backward()
            if share:
                run.means.add_output(output, samples, loss_name)
                if run.heads:
                    run.means.add(f"{self.task}/loss", output.loss, samples if output.weight is None else output.weight)
        # DDP is tied to the parameters that were trainable when it was made.
        run.ranks.average_gradients(self.parameters if run.heads else self.unknown_to_ddp)
        if counted:
            self._divide_gradients_by_mean(sum(counted))

    def _divide_gradients_by_mean(self, weight: Any) -> None:
        """A loss over tokens, say, learns the whole batch's count only after all of its parts have run."""
        ranks = self.run.ranks
        mean = ranks.add_up(devices.scalar_on(ranks.device, weight, torch.float32).clone()) / ranks.size
        divisor = torch.where(mean > 0, mean, 1)
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.grad /= divisor.to(parameter.device)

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


def _draws_of_rank(run: Run, step: int, shares: list[list[float]]) -> Iterator[list[Draw]]:
    """This rank's micro-batches. Each one's share of the loss joins `shares`; DDP averages over ranks.

    As a method, this would put the stepper in a reference cycle, and a stopped trial would keep its GPU memory.
    """
    ranks, pieces = run.ranks, run.experiment.trainer.micro_batches
    for draw in run.course.draws(step, run.timeline.total):
        if ranks.size == pieces == 1:
            shares.append([1.0])
            yield [draw]
            continue
        own = draw.pieces(ranks.size)[ranks.rank]
        # Batch norm needs two rows in all, and exchanges statistics, so every rank makes the same number of passes.
        fewest = 2 if run.has_batch_norm and ranks.size == 1 else 1
        parts = own.pieces(max(1, min(pieces, len(draw.rows) // ranks.size // fewest)))
        shares.append([len(part.rows) * ranks.size / len(draw.rows) for part in parts])
        if len(own.rows) < fewest:
            # A rank with no rows still has to take part; copies weigh nothing more.
            parts = [Draw((own if len(own.rows) else draw).rows[:1].repeat(fewest), own.seed)]
        yield parts
