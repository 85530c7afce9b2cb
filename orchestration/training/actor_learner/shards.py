"""Which rows each actor is asked for. A row always goes to the same actor, whose buffer knows it."""

import random
from collections.abc import Iterator

import numpy as np

from orchestration.config.experiment import Experiment
from orchestration.data.datasets import Splits
from orchestration.data.order import ENDLESS, Draw, Order, derive_seed


class Shards:
    def __init__(self, experiment: Experiment, splits: Splits, has_batch_norm: bool) -> None:
        self.has_batch_norm = has_batch_norm
        self.seed, self.trainer, count = experiment.seed, experiment.trainer, experiment.actors.count
        categories = splits.categories if experiment.actors.psi else np.full(len(splits.train), "")
        names, codes, sizes = np.unique(categories, return_inverse=True, return_counts=True)
        self.sizes: dict[str, int] = dict(zip(names.tolist(), sizes.tolist(), strict=True))
        dealt = np.argsort(codes, kind="stable")
        self.rows = [
            {name: rows for code, name in enumerate(self.sizes) if len(rows := shard[codes[shard] == code])}
            for shard in (dealt[actor::count] for actor in range(count))
        ]
        self.drawn: list[dict[str, int]] = [dict.fromkeys(shard, 0) for shard in self.rows]
        self._draws: dict[tuple[int, str], Iterator[Draw]] = {}

    def draw(self, actor: int, psi: dict[str, float]) -> tuple[str, list[int], int]:
        """A batch is all of one category, so that its gradient speaks for that category."""
        shard, drawn = self.rows[actor], self.drawn[actor]
        seed = derive_seed("acting", self.seed, actor, sum(drawn.values()))
        [name] = random.Random(seed).choices(list(shard), [psi[name] for name in shard]) if psi else shard
        if (actor, name) not in self._draws:
            size = -(-self.trainer.batch_size // self.trainer.micro_batches)
            order_seed = derive_seed("shard", self.seed, actor, name)
            order = Order(
                len(shard[name]), size, order_seed, self.trainer.shuffle, self.trainer.drop_last, self.has_batch_norm
            )
            self._draws[actor, name] = order.draws(drawn[name], ENDLESS)
        drawn[name] += 1
        rows = shard[name][next(self._draws[actor, name]).rows.numpy()].tolist()
        return name, rows * 2 if self.has_batch_norm and len(rows) == 1 else rows, seed

    def state_dict(self) -> dict[str, list[dict[str, int]]]:
        return {"drawn": self.drawn}

    def load_state_dict(self, state: dict[str, list[dict[str, int]]]) -> None:
        self.drawn, self._draws = state["drawn"], {}
