"""Moves pretrained weights to where a model has the same classes, features or tokens."""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]


def moved_by_name(
    weights: Weights, model: nn.Module, wider: Callable[[], nn.Module], old: Sequence[Hashable], new: Sequence[Hashable]
) -> Weights:
    """`wider` makes the model with one name more, which shows in any network the axes that go by these names.

    A new name keeps its fresh weights. A tensor that goes by them in some other way is left out.
    """
    if list(old) == list(new):
        return weights
    places = {name: place for place, name in enumerate(old)}
    pairs = torch.tensor([(place, places[name]) for place, name in enumerate(new) if name in places]).view(-1, 2)
    moved, other = dict(weights), wider().state_dict()
    for name, fresh in model.state_dict().items():
        if name not in weights or fresh.shape == other[name].shape:
            continue
        axis = next(axis for axis, size in enumerate(fresh.shape) if size != other[name].shape[axis])
        own, saved = fresh.cpu().clone().movedim(axis, 0), weights[name].movedim(axis, 0)
        if len(pairs) and (len(own), saved.shape) == (len(new), (len(old), *own.shape[1:])):
            own[pairs[:, 0]] = saved[pairs[:, 1]].to(own.dtype)
            moved[name] = own.movedim(0, axis)
        elif weights[name].shape == fresh.shape:
            del moved[name]
    return moved
