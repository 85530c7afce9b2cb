"""One optimizer step of one model, on any number of ranks."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from orchestration import devices
from orchestration.data import randomness
from orchestration.data.transfer import tensors_in
from orchestration.training.distributed import DataParallel, ranks_in_step
from orchestration.training.gpu.cuda_graphs import StepGraphs, may_use_graphs
from orchestration.training.model.modes import autocast
from orchestration.training.model.submodules import has_cudnn_dropout
from orchestration.training.profiling import stopwatch
from orchestration.training.run import Run
from orchestration.training.trainable import LossFunction, LossModule, Output, overrides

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


class SingleStepper:
    """Steps one run. It is also the `update` that the trainable's `step` calls."""

    def __init__(self, run: Run, may_use_graph: bool = True) -> None:
        self.run = run
        self.step = run.progress.step
        self.trainer = run.experiment.trainer
        self.precision = precision(run)
        module = LossModule(run.model)
        is_replicated = run.ranks.size > 1 and run.has_fixed_parameters and not run.sharded
        self.ddp = DataParallel(module, run.ranks) if is_replicated else None
        self.unknown_to_ddp = [parameter for parameter in run.parameters if not parameter.requires_grad]
        wrapper = self.ddp or run.sharded
        self.forward = wrapper.module if wrapper else module.forward
        if self.trainer.compile:
            self.forward = torch.compile(self.forward)
        # A step of the trainable's own may change anything between two updates.
        is_static = may_use_graph and run.has_static_step and not overrides(run.trainable, "step")
        is_one_pass = run.ranks.size == self.trainer.micro_batches == 1
        self.graphs = StepGraphs(run) if is_static and is_one_pass and may_use_graphs(run) else None
        self.is_on_gpu = run.ranks.device != devices.CPU
        self.reseeds_cudnn = self.is_on_gpu and self.trainer.deterministic and has_cudnn_dropout(run.model)
        self.shapes_seen: set[Any] = set()
        self.batches = run.batches()
        randomness.restore(run.random, run.ranks.device)

    def take_step(self) -> None:
        self.step = self.run.progress.step
        self.micro_batches = next(self.batches)
        stopwatch.lap("data")
        if self.is_on_gpu:
            self._prepare_cudnn()
        with ranks_in_step():
            self.run.trainable.step(self.run.model, self)

    def sync_means(self) -> None:
        """A single run adds to its means directly."""

    def sync_state(self) -> None:
        self.run.random = randomness.capture(self.run.ranks.device)
        if self.graphs:
            self.graphs.expect_other_code()

    def __call__(self, loss: LossFunction, optimizer: str = "main") -> None:
        run = self.run
        optimizers = run.optimizers_for(optimizer)
        loss_name = "loss" if optimizer == "main" else f"{optimizer}_loss"
        if self.graphs:
            [((batch, samples), _)] = self.micro_batches
            output, gradients = self.graphs(functools.partial(self._one_pass, loss), batch)
            for parameter, gradient in zip(self.run.parameters, gradients, strict=True):
                parameter.grad = gradient
            run.record_loss(output, samples, loss_name)
        else:
            self._accumulate_gradients(loss, loss_name)
        run.after_backward(optimizer)
        self._apply_gradients(optimizers)

    def _prepare_cudnn(self) -> None:
        if torch.backends.cudnn.benchmark:  # it times every new shape, which pays only if shapes come again
            self.shapes_seen.add(tuple(tensor.shape for tensor in tensors_in(self.micro_batches[0])))
            torch.backends.cudnn.benchmark = len(self.shapes_seen) <= _MOST_SHAPES_TO_BENCHMARK
        if self.reseeds_cudnn:  # no checkpoint holds its dropout state, so each step takes a new one from the generator
            generator = randomness.torch_generator(self.run.ranks.device)
            generator.set_state(generator.get_state())

    def _clear_gradients(self) -> None:
        for parameter in self.run.parameters:
            parameter.grad = None

    def _one_pass(self, loss: LossFunction, batch: Any) -> tuple[Output, list[torch.Tensor | None]]:
        """The part of a step that a CUDA graph can hold."""
        self._clear_gradients()
        with self.precision():
            output = self.forward(loss, batch)
        self.run.scaler.scale(output.loss).backward()
        detached = {name: _detached(value) for name, value in (output.log or {}).items()}
        logged = Output(output.loss.detach(), weight=_detached(output.weight), log=detached)
        return logged, [parameter.grad for parameter in self.run.parameters]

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
                run.record_loss(output, samples, loss_name)
        if not run.sharded:  # DDP is tied to the parameters that were trainable when it was made
            run.ranks.average_gradients(self.unknown_to_ddp if self.ddp else run.parameters)
        if counted:
            self._divide_gradients_by_mean(sum(counted))

    def _divide_gradients_by_mean(self, weight: Any) -> None:
        """A loss over tokens, say, learns the whole batch's count only after all of its parts have run."""
        ranks = self.run.ranks
        mean = ranks.add_up(devices.scalar_on(ranks.device, weight, torch.float32).clone()) / ranks.size
        divisor = torch.where(mean > 0, mean, 1)
        for parameter in self.run.parameters:
            if parameter.grad is not None:
                parameter.grad /= divisor.to(parameter.device)

    def _apply_gradients(self, optimizers: list[torch.optim.Optimizer]) -> None:
        scaler, trainer = self.run.scaler, self.trainer
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if trainer.clip_norm or trainer.clip_value:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
            parameters = [_for_clipping(parameter) for group in groups for parameter in group["params"]]
            if trainer.clip_value:
                nn.utils.clip_grad_value_(parameters, trainer.clip_value)
            if trainer.clip_norm:
                nn.utils.clip_grad_norm_(parameters, trainer.clip_norm)
        factor = self.run.rate_factor(self.step + 1)
        scheduled = [(group, group["lr"]) for group in groups] if factor != 1 else []
        for group, rate in scheduled:
            group["lr"] = rate * factor
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        for group, rate in scheduled:  # the schedule works from the rates without the factor
            group["lr"] = rate
