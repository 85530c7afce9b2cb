"""All that a worker keeps from one trial for the next."""

from collections import defaultdict
from typing import TYPE_CHECKING

from orchestration.config import keys
from orchestration.config.values import Settings
from orchestration.training.model.frozen import WeightPool
from orchestration.training.reuse.batches import SharedBatches
from orchestration.training.reuse.cache import ResultCache
from orchestration.training.reuse.frozen_modules import FrozenCalls, frozen_modules

if TYPE_CHECKING:
    from orchestration.training.run import Run


def shape_of(model: Settings) -> str:
    """A model's settings but for fractions such as dropout rates, which differ in every trial of a search."""
    return repr({key: value for key, value in keys.flatten(model.dump()).items() if not isinstance(value, float)})


class Reuse:
    def __init__(self) -> None:
        self.weights = WeightPool()
        self.cache = ResultCache()
        self.batches = SharedBatches(self.cache)
        self._checked: dict[str, set[str]] = defaultdict(set)  # by the model's shape

    def attach(self, run: Run, with_frozen_modules: bool = True) -> None:
        """From now on the run takes the batches and outputs that others have left, and leaves its own."""
        run.load_batches = self.batches.load
        self.batches.checks_every_member = run.workload.overrides("step")  # which is where a data set gets changed
        if with_frozen_modules and not run.experiment.trainer.compile:
            checked = self._checked[shape_of(run.experiment.model)]
            calls = FrozenCalls(run.frozen, self.cache, checked, run.ranks.device, run.notes)
            for name, module in frozen_modules(run).items():
                calls.intercept(name, module)
