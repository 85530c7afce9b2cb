"""The user's loss for all members at once, each with the dropout masks that it would have had alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from orchestration.data import randomness
from orchestration.training.fusion.dropout import DropoutMode, attention_weights
from orchestration.training.fusion.linear import linear
from orchestration.training.fusion.tracing import Dropout
from orchestration.training.run import Run
from orchestration.training.step import LossModule, precision


@dataclass
class Stream:
    """A random stream, which members with the same seed and rates share."""

    state: Tensor
    dropouts: list[Dropout]


class FusedForward(DropoutMode):
    def __init__(self, runs: list[Run], dropouts: list[list[Dropout]]) -> None:
        super().__init__()
        self.template = runs[0]
        self.module = LossModule(self.template.model)
        self.precision = precision(self.template)
        self.device = self.template.ranks.device
        self.generator = randomness.torch_generator(self.device)
        states = [run.random[self.device.type] for run in runs]
        keys = [(state.numpy().tobytes(), tuple(own)) for state, own in zip(states, dropouts, strict=True)]
        distinct = {key: Stream(*parts) for key, *parts in zip(keys, states, dropouts, strict=True)}  # type: ignore[arg-type]
        self.streams = list(distinct.values())
        self.stream_of = [list(distinct).index(key) for key in keys]
        self.stream_numbers = torch.tensor(self.stream_of, device=self.device)
        self.is_ever_active = [any(own.rate for own in calls) for calls in zip(*dropouts, strict=True)]
        self.has_tied_weights = len(list(self.module.parameters())) < len(
            list(self.module.named_parameters(remove_duplicate=False))
        )

    def __call__(
        self, tensors: dict[str, Tensor], batch: Any, batch_is_shared: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The members' losses and logged values. The latter have the loss's weight under "", if it has one."""
        # Tracing has shown that dropout is the only randomness, and that is drawn for each stream by hand.
        vectorised = torch.vmap(self._loss, (0, None if batch_is_shared else 0, 0), randomness="same")
        with self.precision():
            return vectorised({f"model.{name}": tensor for name, tensor in tensors.items()}, batch, self.stream_numbers)

    def _loss(self, tensors: dict[str, Tensor], batch: Any, stream: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        self.stream, self.calls = stream, 0
        with self:
            output = torch.func.functional_call(
                self.module, tensors, (self.template.trainable.loss, batch), tie_weights=self.has_tied_weights
            )
        logged = dict(output.log or {}) | ({} if output.weight is None else {"": output.weight})
        return output.loss, {name: torch.as_tensor(value).detach().reshape(()) for name, value in logged.items()}

    def dropout(self, func: Callable[..., Tensor], values: Tensor, rate: float, inplace: bool) -> Tensor:
        call, self.calls = self.calls, self.calls + 1
        if not self.is_ever_active[call]:
            return values
        layout = self.streams[0].dropouts[call].layout or range(values.dim())
        ones = torch.empty_permuted(values.shape, list(layout), dtype=values.dtype, device=self.device).fill_(1)
        masks = []
        for stream in self.streams:
            self.generator.set_state(stream.state)
            masks.append(func(ones, stream.dropouts[call].rate, True))
            stream.state = self.generator.get_state()
        mask = masks[0] if len(masks) == 1 else torch.stack(masks).index_select(0, self.stream[None])[0]
        return values.mul_(mask) if inplace else values * mask

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if enable_gqa:
            key, value = (part.repeat_interleave(query.shape[-3] // part.shape[-3], -3) for part in (key, value))
        weights = attention_weights(query, key, attn_mask, is_causal, scale)
        return self.dropout(F.dropout, weights, dropout_p, inplace=False) @ value

    def other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return (linear if func is F.linear else func)(*args, **kwargs)
