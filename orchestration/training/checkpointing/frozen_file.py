"""Frozen weights are stored once for an experiment, in a file that its checkpoints refer to."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from orchestration.data import files
from orchestration.data.fingerprints import digest
from orchestration.trial.messages import FROZEN

_WEIGHTS = ("model", "training_model")


def name_for(digests: Mapping[str, str]) -> str:
    return f"{FROZEN}{digest(sorted(set(digests.values())))[:32]}.pt"


def without_frozen(state: dict[str, Any], digests: dict[str, str]) -> dict[str, Any]:
    """`digests` names the weights to leave out."""
    rest = {key: copy.copy(state[key]) for key in _WEIGHTS if key in state}
    for weights in rest.values():
        for name in digests:
            del weights[name]
    return state | rest | {"frozen": {"file": name_for(digests), "digests": digests, "order": list(state["model"])}}


def with_frozen(
    state: dict[str, Any], location: str, read: Callable[[str], Any], at_hand: Mapping[str, Tensor]
) -> dict[str, Any]:
    """The file is read only if `at_hand`, by digest, lacks some of the weights."""
    frozen = state.pop("frozen")
    if not set(frozen["digests"].values()) <= at_hand.keys():
        at_hand = read(files.join(files.parent(files.parent(location)), files.name_of(frozen["file"])))["weights"]
    for weights in (state[key] for key in _WEIGHTS if key in state):
        for name in frozen["order"]:
            weights[name] = weights.pop(name) if name in weights else at_hand[frozen["digests"][name]]
    return state
