"""`trainer.strategy: fsdp`: each rank holds a part of every parameter, gradient and optimizer state."""

import copy
import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from orchestration.config.experiment import Experiment
from orchestration.errors import SettingError
from orchestration.ranks import Ranks
from orchestration.training.checkpointing.shards import rows_of_rank
from orchestration.training.loading.workload import Workload
from orchestration.training.model.blocks import blocks_of
from orchestration.training.trainable import LossModule

_KEY = "trainer.strategy"


def require_fit_for_sharding(experiment: Experiment, workload: Workload) -> None:
    trainer = experiment.trainer
    if trainer.strategy != "fsdp":
        return
    optimizers = {chosen.name.lower() for chosen in (experiment.optimizer, *experiment.optimizers.values())}
    obstacles = {
        "Tasks": bool(workload.tasks),
        "actors or an evaluator": workload.acts or bool(trainer.evaluator),
        "a trainable's own state() or evaluation_model()": any(map(workload.overrides, ("state", "evaluation_model"))),
        "resources.auxiliary": bool(experiment.resources.auxiliary),
        "inference or trainer.histograms_every": bool(experiment.inference or trainer.histograms_every),
        "fp16; bf16 works": trainer.precision == "fp16",
        "Adafactor, whose state isn't divided by rows": "adafactor" in optimizers,
    }
    for obstacle in filter(obstacles.get, obstacles):
        raise SettingError(_KEY, f"fsdp can't be combined with {obstacle}.")


class ShardedModel:
    """Shards a model in place. A block's parameters are gathered while it runs, and the rest for a whole pass."""

    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        from torch.distributed.fsdp import fully_shard

        for name, parameter in model.named_parameters():
            if not parameter.dim():
                raise SettingError(_KEY, f"fsdp can't divide {name}, which is a single number. Give it the shape (1,).")
        self.ranks, mesh = ranks, _mesh(ranks.device.type, ranks.size)
        uses = _uses(model)
        for block in blocks_of(model):
            if all(uses[parameter] == count for parameter, count in _uses(block).items()):  # none is tied to another's
                fully_shard(block, mesh=mesh)
        self.module = cast(Any, fully_shard(LossModule(model), mesh=mesh))
        with torch.no_grad():  # FSDP takes the first module that is called for the outermost
            self.module(lambda model, batch: torch.zeros(()), None)
        self.module.reshard()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """For code that calls the model outside a training step. Every rank has to make the same calls."""
        self.module.unshard()
        try:
            yield
        finally:
            self.module.reshard()

    def sharded_weights(self, weights: dict[str, Any]) -> dict[str, Any]:
        current, sharded = self.module.model.state_dict(), copy.copy(weights)
        sharded.update({name: self._like(current.get(name), saved) for name, saved in weights.items()})
        return sharded

    def sharded_optimizer_state(self, optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        parameters = dict(enumerate(parameter for group in optimizer.param_groups for parameter in group["params"]))
        states = {
            index: {name: self._like(parameters.get(index), value) for name, value in state.items()}
            for index, state in saved["state"].items()
        }
        return saved | {"state": states}

    def _like(self, sharded: Any, saved: Any) -> Any:
        """`saved` is the whole tensor, or this rank's rows of it."""
        from torch.distributed.tensor import DTensor

        if not (isinstance(sharded, DTensor) and isinstance(saved, Tensor) and saved.dim() == sharded.dim()):
            return saved
        if saved.shape == sharded.shape:
            rows = rows_of_rank(len(saved), self.ranks.rank, self.ranks.size)
            saved = saved[rows.start : rows.stop].clone(memory_format=torch.contiguous_format)
        if saved.shape != sharded.to_local().shape:
            raise ValueError(f"a saved tensor doesn't have the shape {list(sharded.shape)}.")
        mesh, placements = sharded.device_mesh, sharded.placements
        return DTensor.from_local(saved, mesh, placements, shape=sharded.shape, stride=sharded.stride())


@functools.cache
def _mesh(device_type: str, size: int) -> Any:
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh(device_type, (size,))


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
