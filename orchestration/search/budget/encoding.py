"""A search space as numbers. A position has a share from 0 to 1 for each key; features are what the model compares."""

from typing import Any

import numpy as np

from orchestration.config.space import Space, applicable, in_order, meets
from orchestration.search.searchers import Params

_BELOW_ONE = 1 - 1e-12


class Encoding:
    def __init__(self, space: Space) -> None:
        self.space = {key: space[key] for key in in_order(space)}
        self.continuous = {key for key, values in space.items() if values.values is None}

    def position(self, params: Params) -> np.ndarray:
        return np.array([values.place(params[key]) if key in params else 0.5 for key, values in self.space.items()])

    def params(self, position: np.ndarray) -> Params:
        shares = zip(self.space.items(), np.clip(position, 0, _BELOW_ONE).tolist(), strict=True)
        params = {key: values.at(share) for (key, values), share in shares}
        # A bound is often chosen, and should read 0.1 and not 0.09999999999931.
        rounded = {key: self.space[key].nearest(float(f"{params[key]:.8g}")) for key in self.continuous}
        return applicable(self.space, params | rounded)

    def features(self, positions: np.ndarray) -> np.ndarray:
        """Positions that give the same settings give the same features."""
        columns, chosen, applies = [], dict[str, list[Any]](), dict[str, np.ndarray]()
        for (key, values), shares in zip(self.space.items(), np.clip(positions, 0, _BELOW_ONE).T, strict=True):
            applies[key] = np.ones(len(shares), bool)
            for parent, wanted in (values.when or {}).items():
                applies[key] &= applies[parent] & np.array([meets(value, wanted) for value in chosen[parent]])
            if key not in self.continuous:
                chosen[key] = list(map(values.at, shares.tolist()))
            if values.choice and not _is_ordered(values.choice):
                places = (shares * len(values.choice)).astype(int)
                columns.append(np.eye(len(values.choice))[places] * applies[key][:, None] / np.sqrt(2))
            else:
                along = list(map(values.place, chosen[key])) if key in chosen else shares
                columns.append(np.where(applies[key], along, 0.5))
        return np.column_stack(columns)


def _is_ordered(choices: list[Any]) -> bool:
    are_numbers = all(type(choice) in (int, float) for choice in choices)
    return len(choices) < 3 or (are_numbers and choices in (sorted(choices), sorted(choices, reverse=True)))
