"""The learner's side: a bounded queue of requests, and a copy of all that the actors remember.

Requests go to the actors in turn and their results are used in order, and each names its weights. So what the learner
sees doesn't depend on timing, or on whether the actors are processes of their own.
"""

import copy
import math
from collections import defaultdict, deque
from typing import Any, Protocol

import torch
from torch import nn

from orchestration.config.experiment import Experiment
from orchestration.data import randomness
from orchestration.data.transfer import to_device
from orchestration.errors import InputError
from orchestration.training.actor_learner.policy import ActRequest, ActResult, Policy, Weights
from orchestration.training.actor_learner.psi import CategoryWeights
from orchestration.training.actor_learner.shards import Shards
from orchestration.training.checkpointing import checkpoints
from orchestration.training.evaluation.means import Means
from orchestration.training.loading.workload import Workload
from orchestration.training.model.submodules import has_batch_norm
from orchestration.training.trainable import Trainable
from orchestration.trial.heartbeat import heartbeat

_LEAST_PATIENCE = 200


class ActorPool(Protocol):
    """Where the actors run."""

    def is_up(self, actor: int) -> bool: ...

    def send(self, request: ActRequest) -> None: ...

    def count_ready(self) -> int: ...

    def receive(self, request: ActRequest) -> ActResult | None:
        """The answer to the oldest request; None if its actor was lost."""


class ExperienceQueue:
    def __init__(
        self, experiment: Experiment, workload: Workload, trainable: Trainable, model: nn.Module, device: torch.device
    ) -> None:
        self.experiment, self.workload, self.settings = experiment, workload, experiment.actors
        self.max_lag = math.inf if self.settings.max_lag is None else self.settings.max_lag
        self.trainable, self.model, self.device = trainable, model, device
        self.shards = Shards(experiment, workload.splits, has_batch_norm(model))
        self.psi = self.settings.psi and CategoryWeights(experiment, workload, self.shards.sizes, device)
        self.buffers: list[dict[Any, Any]] = [{} for _ in range(self.settings.count)]
        self.cache: dict[Any, Any] = {}  # without the writes that waiting requests carry
        self.requests: deque[ActRequest] = deque()
        self.weights: dict[int, Weights] = {}  # by version, for as long as a request may need them
        self.writes: dict[Any, Any] = {}  # to the cache, for the next request to carry
        self.turn = 0
        self.category = ""  # of the latest experience
        self.actor_pool: ActorPool = LocalActorPool(self)
        self.has_begun = False
        self.unchecked: defaultdict[int, dict[Any, Any]] = defaultdict(dict)  # changes since the last checkpoint
        trainable.acting_at = 0, self.chances

    @property
    def chances(self) -> dict[str, float]:
        return self.psi.chances if self.psi else {}

    def experiences(self, step: int, means: Means) -> list[tuple[Any, int]]:
        """A step's, each with the number of rows that it was made from."""
        self._begin_step(step)
        return [self._take(step, part, means) for part in range(self.experiment.trainer.micro_batches)]

    def note_gradient(self) -> None:
        if self.psi:
            self.psi.compare(self.category, self.model)

    def _begin_step(self, step: int) -> None:
        if self.psi:
            self.psi.before_step(step, self.trainable, self.model)
        self.trainable.acting_at = step + 1, self.chances
        if not self.weights or step - max(self.weights) >= min(self.settings.sync_every, self.max_lag + 1):
            self.weights[step] = {
                name: one.to("cpu", copy=True) if torch.is_tensor(one) else copy.deepcopy(one)
                for name, one in self.model.state_dict().items()
            }
        if not self.has_begun:
            self.has_begun = True
            for request in self.requests:
                self.actor_pool.send(request)

    def _take(self, step: int, part: int, means: Means) -> tuple[Any, int]:
        epoch = -(-len(self.workload.splits.train) // self.experiment.trainer.batch_size)
        patience = self.settings.patience or max(_LEAST_PATIENCE, 2 * epoch * self.experiment.trainer.micro_batches)
        empty = 0
        while empty < patience:
            self._fill_queue(step, part)
            means.add("queue_depth", self.actor_pool.count_ready(), 1)
            request, result = self._take_oldest()
            if result is None:
                continue
            heartbeat.beat()
            for name, value in result.logged:
                means.add(name, value, 1)
            if result.experience is not None:
                means.add("lag", step - request.version, 1)
                self.category = request.category
                return to_device(result.experience, self.device), len(request.rows)
            empty += 1
            if self.psi:
                self.psi.found_nothing_in(request.category)
        raise InputError(
            f"No experience is coming: at step {step}, act() has returned None for {patience} batches in a row. "
            "Give the actors a warm start or easier data, or raise actors.patience."
        )

    def _take_oldest(self) -> tuple[ActRequest, ActResult | None]:
        request = self.requests.popleft()
        self.cache |= request.writes
        if result := self.actor_pool.receive(request):
            for key in result.moved:
                self.buffers[request.actor].pop(key, None)
            self.buffers[request.actor] |= result.changed
            self.writes |= result.writes
            self.unchecked[request.actor] |= result.changed
            self.unchecked[-1] |= result.writes
        oldest = self.requests[0].version if self.requests else max(self.weights)
        self.weights = {version: one for version, one in self.weights.items() if version >= oldest}
        return request, result

    def _fill_queue(self, step: int, part: int) -> None:
        """No experience is asked for that would be too stale when its turn came, so none is thrown away."""
        while len(self.requests) < (self.settings.queue or 2 * self.settings.count):
            due = step + (part + len(self.requests)) // self.experiment.trainer.micro_batches
            if due - max(self.weights) > self.max_lag:
                return
            self._issue()

    def _issue(self) -> None:
        writes, self.writes = self.writes, {}
        count = self.settings.count
        in_turn = ((self.turn + ahead) % count for ahead in range(count))
        actor = next(filter(self.actor_pool.is_up, in_turn), self.turn)
        self.turn, psi = (actor + 1) % count, self.chances
        self.requests.append(ActRequest(actor, *self.shards.draw(actor, psi), max(self.weights), psi, writes))
        self.actor_pool.send(self.requests[-1])

    def state_dict(self) -> dict[str, Any]:
        checkpoints.require_loadable(
            [*self.unchecked.values(), self.psi and self.psi.buffer], "An actor's buffer or cache"
        )
        self.unchecked.clear()
        return {
            "buffers": self.buffers,
            "cache": self.cache,
            "tickets": [request._asdict() for request in self.requests],
            "weights": self.weights,
            "writes": self.writes,
            "turn": self.turn,
            "shards": self.shards.state_dict(),
            "psi": self.psi and self.psi.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.buffers, self.cache, self.writes = state["buffers"], state["cache"], state["writes"]
        self.weights, self.turn = state["weights"], state["turn"]
        self.requests = deque(ActRequest(**request) for request in state["tickets"])
        self.shards.load_state_dict(state["shards"])
        if self.psi:
            self.psi.load_state_dict(state["psi"])


class LocalActorPool:
    """Every actor in this process. A request is answered when its turn comes, from the learner's copies."""

    def __init__(self, queue: ExperienceQueue) -> None:
        self.queue = queue
        self.policy: Policy | None = None

    def is_up(self, actor: int) -> bool:
        return True

    def send(self, request: ActRequest) -> None:
        """It waits in the queue until `receive` is called."""

    def count_ready(self) -> int:
        return 0

    def receive(self, request: ActRequest) -> ActResult:
        queue = self.queue
        with randomness.preserved(queue.device):
            self.policy = self.policy or Policy(queue.experiment, queue.workload, queue.device)
            if self.policy.version != request.version:
                self.policy.load(request.version, queue.weights[request.version])
            return self.policy.act(request, queue.buffers[request.actor], queue.cache)
