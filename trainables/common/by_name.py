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
    moved, state = dict(weights), model.state_dict()
    other = {name: one for name, one in wider().state_dict().items() if not nn.parameter.is_lazy(one)}
    axes = {
        name: [axis for axis, size in enumerate(state[name].shape) if size != other[name].shape[axis]]
        for name in state.keys() & other.keys() & weights.keys()
    }
    # Where an inner width follows the number of inputs, only the layer that has both goes by the names.
    most = max(map(len, axes.values()), default=0)
    for name, [*_, axis] in (
        (name, differing) for name, differing in axes.items() if differing and len(differing) == most
    ):
        fresh, saved = state[name].cpu().clone().movedim(axis, 0), weights[name].movedim(axis, 0)
        if len(pairs) and (len(fresh), saved.shape) == (len(new), (len(old), *fresh.shape[1:])):
            fresh[pairs[:, 0]] = saved[pairs[:, 1]].to(fresh.dtype)
            moved[name] = fresh.movedim(0, axis)
        elif saved.shape == fresh.shape:
            del moved[name]
    return moved
