"""An actor's side: it takes a request, calls `act`, and hands back the experience with what it has changed."""

from typing import Any, NamedTuple

import torch

from orchestration.config.experiment import Experiment
from orchestration.data import randomness
from orchestration.data.order import Draw
from orchestration.data.transfer import to_device
from orchestration.training.actor_learner.actor import Actor
from orchestration.training.loading.workload import Workload
from orchestration.training.model.modes import autocast
from orchestration.training.trainable import build_model

Weights = dict[str, torch.Tensor]


class ActRequest(NamedTuple):
    """Asks one actor for one batch of experience. With the actor's memory, it decides the answer."""

    actor: int
    category: str
    rows: list[int]
    seed: int
    version: int
    psi: dict[str, float]
    writes: dict[Any, Any]  # to the shared cache, since the request before


class ActResult(NamedTuple):
    experience: Any
    changed: dict[Any, Any]  # in the actor's buffer
    moved: set[Any]
    writes: dict[Any, Any]
    logged: list[tuple[str, float]]


class Policy:
    def __init__(self, experiment: Experiment, workload: Workload, device: torch.device) -> None:
        randomness.seed_all(experiment.seed)
        self.trainable = workload.new_trainable()
        self.model = build_model(self.trainable, experiment.model, workload.splits, device).eval()
        self.fetcher, self.device = workload.fetcher("train", device), device
        self.precision = autocast(experiment.trainer.precision, device)
        self.version: int | None = None

    def load(self, version: int, weights: Weights) -> None:
        # The weights are those of training mode. A served module's are elsewhere.
        self.model.train().load_state_dict(weights, strict=False)
        self.model.eval()
        self.version = version

    def act(self, request: ActRequest, buffer: dict[Any, Any], cache: dict[Any, Any]) -> ActResult:
        batch = to_device(self.fetcher.fetch(Draw(torch.tensor(request.rows), request.seed)), self.device)
        actor = Actor(request.actor, request.version, dict(request.psi), buffer, cache)
        randomness.seed_all(request.seed ^ 1 << 31)  # the samples' own seeds count up from the request's
        with torch.no_grad(), self.precision():
            experience = self.trainable.act(self.model, batch, actor)
        changed = {key: buffer[key] for key in actor.buffer.used}
        return ActResult(experience, changed, actor.buffer.moved, actor.cache.writes(), actor.logged)
