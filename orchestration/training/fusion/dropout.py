"""Finds every dropout in a forward pass, however the user's module reaches it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, redispatch_function

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}


class DropoutMode(TorchFunctionMode):
    """Passes each dropout to `dropout`, attention to `attention`, and all else to `other`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            # These functions pass on all but their input by keyword.
            if not kwargs["training"]:
                return args[0]
            return self.dropout(func, args[0], kwargs["p"], kwargs["inplace"])
        if func is F.multi_head_attention_forward:
            with self:  # look inside it
                return redispatch_function(func, types, args, kwargs)
        if func is F.scaled_dot_product_attention:
            return self.attention(*args, **kwargs)
        return self.other(func, args, kwargs)

    def dropout(self, func: Callable[..., Tensor], values: Tensor, rate: float, inplace: bool) -> Tensor:
        raise NotImplementedError

    def attention(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def other(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None) -> Tensor:
    """The part of scaled dot-product attention before its dropout."""
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if mask is None:
        return scores.softmax(-1)
    scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    sees_nothing = scores.isneginf().all(-1, keepdim=True)  # such a row attends to nothing, and isn't NaN
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
