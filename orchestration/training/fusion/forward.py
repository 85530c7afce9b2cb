"""The user's loss for all members at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from orchestration import devices
from orchestration.training.fusion import kernels
from orchestration.training.fusion.dropout import DropoutMode, attention_weights
from orchestration.training.fusion.masks import MaskRequest, Masks
from orchestration.training.run import Run
from orchestration.training.step import precision
from orchestration.training.trainable import LossModule

_READ_VALUES = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.item, Tensor.data_ptr, Tensor.__dlpack__}
_OUR_OWN: dict[Any, Any] = {
    F.linear: kernels.linear,
    F.cross_entropy: kernels.cross_entropy,
    F.embedding: kernels.embedding,
}


class FusedForward(DropoutMode):
    def __init__(self, template: Run, masks: Masks) -> None:
        super().__init__()
        self.loss = template.trainable.loss
        self.module = LossModule(template.model)
        self.precision = precision(template)
        self.masks = masks
        self.members = torch.arange(len(masks.of_member), device=template.ranks.device)
        every_use = list(self.module.named_parameters(remove_duplicate=False))
        self.has_tied_weights = len(list(self.module.parameters())) < len(every_use)
        self.reads_values = False  # from tensors into Python, where a recording wouldn't follow them

    def __call__(
        self, tensors: dict[str, Tensor], batch: Any, is_shared: bool, drawn: list[Tensor] | None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The members' losses and logged values; among the latter, the loss's weight as "", if it has one.

        Masks are drawn as they are needed, unless those for `requests` have been `drawn` beforehand.
        """
        self.requests: list[MaskRequest] = []
        self.drawn, self.calls = drawn, 0
        # Tracing has shown that dropout is the only randomness, and that is drawn for each member by hand.
        vectorised = torch.vmap(self._loss, (0, None if is_shared else 0, 0), randomness="same")
        with self.precision():
            return vectorised({f"model.{name}": tensor for name, tensor in tensors.items()}, batch, self.members)

    def _loss(self, tensors: dict[str, Tensor], batch: Any, member: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        self.member = member
        with self:
            arguments = self.loss, batch
            output = torch.func.functional_call(self.module, tensors, arguments, tie_weights=self.has_tied_weights)
        logged = dict(output.log or {}) | ({} if output.weight is None else {"": output.weight})
        device = output.loss.device
        return output.loss, {name: devices.scalar_on(device, value) for name, value in logged.items()}

    def dropout(self, func: Callable[..., Tensor], values: Tensor, rate: float, inplace: bool) -> Tensor:
        call, self.calls = self.calls, self.calls + 1
        if not self.masks.is_ever_active[call]:
            return values
        request = MaskRequest(call, func, values.shape, values.dtype, inplace)
        masks = self.masks.draw(request) if self.drawn is None else self.drawn[len(self.requests)]
        self.requests.append(request)
        mask = masks[0] if len(self.masks.streams) == 1 else masks.index_select(0, self.member[None])[0]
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
        self.reads_values |= func in _READ_VALUES
        return _OUR_OWN.get(func, func)(*args, **kwargs)
