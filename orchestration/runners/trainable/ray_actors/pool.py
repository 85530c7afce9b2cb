"""The Ray actors that work beside one learner, and how one that dies is replaced."""

import contextlib
import pickle
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from orchestration.config.experiment import Resources
from orchestration.errors import InputError
from orchestration.runners.trainable.ray_actors.roles import ActorRole, EvaluatorRole, Reply
from orchestration.runners.trainable.ray_actors.server import ServerRole
from orchestration.training.actor_learner.checks import has_evaluator
from orchestration.training.actor_learner.experience_queue import ExperienceQueue
from orchestration.training.actor_learner.policy import ActRequest, ActResult
from orchestration.training.actor_learner.run import LearnerRun
from orchestration.training.artifacts import log_artifact
from orchestration.training.loading.workload import Job
from orchestration.training.run import Run
from orchestration.trial.heartbeat import heartbeat
from orchestration.trial.runner import HelperProcesses

_ROLES: dict[str, Any] = {
    "actors": ray.remote(ActorRole),
    "server": ray.remote(ServerRole),
    "evaluator": ray.remote(concurrency_groups={"heartbeat": 1})(EvaluatorRole),  # type: ignore[call-overload]
}
_LOOK_SECONDS = 1.0


class ActorDied(Exception):
    pass


class RestartableActor:
    """A Ray actor that is started again if it dies."""

    def __init__(self, name: str, start: Callable[[], Any]) -> None:
        self.name, self.start, self.handle = name, start, start()
        self.losses = self.retries = 0
        self.begun: Any = None  # the reply to `begin`, until it has been read

    def begin(self, *arguments: Any) -> None:
        self.arguments, self.begun = arguments, self.handle.begin.remote(*arguments)

    def await_beginning(self) -> None:
        while self.begun:
            try:
                self.get()
            except ActorDied as why:
                self.replace(why, *self.arguments)

    def get(self, reference: Any = None) -> Any:
        """An error in the user's code is raised as it was there."""
        try:
            begun, self.begun = self.begun, None
            for pending in filter(None, (begun, reference)):
                reply: Reply = ray.get(pending)
                print(reply.printed, end="")
                for name, content in reply.artifacts.items():
                    log_artifact(content, name)
        except RayTaskError as error:
            cause = error.cause
            while isinstance(cause, RayTaskError):
                cause = cause.cause
            if isinstance(cause, InputError | RayError):
                raise cause from None
            raise
        except RayError as error:
            raise ActorDied(str(error).strip().splitlines()[0]) from None
        if reference:
            self.losses = 0
        return reply.value if reference else None

    def replace(self, why: Exception, *arguments: Any) -> None:
        self.losses += 1
        if self.losses > self.retries:
            raise InputError(f"{self.name} has died {self.losses} times in a row (resources.retries): {why}")
        print(f"{self.name} has died, and is being replaced.")
        ray.kill(self.handle)
        self.handle = self.start()
        self.begin(*arguments)


class HelperActors:
    def __init__(self, processes: HelperProcesses, job: Job) -> None:
        self.actors_by_role: dict[str, list[RestartableActor]] = {role: [] for role in _ROLES}
        for index, role in enumerate(processes.roles):
            name = f"Actor {index}" if role == "actors" else f"The {role}"
            self.actors_by_role[role].append(RestartableActor(name, partial(processes.start, index, _ROLES[role], job)))

    def begin(self, run: Run, settings: dict[str, Any]) -> RayEvaluator | None:
        """Sets them to work on a run. Returns its evaluator, if it has one."""
        if isinstance(run, LearnerRun):
            actors, servers = self._of_role("actors", settings), self._of_role("server", settings)
            run.queue.actor_pool = RayActorPool(actors, servers, run.queue, settings)
        if not has_evaluator(run.experiment, run.workload):
            return None
        return RayEvaluator(self._of_role("evaluator", settings)[0], settings)

    def _of_role(self, role: str, settings: dict[str, Any]) -> list[RestartableActor]:
        for actor in self.actors_by_role[role]:
            actor.losses, actor.retries = 0, Resources(**settings.get("resources") or {}).retries
        return self.actors_by_role[role]


class RayEvaluator:
    def __init__(self, actor: RestartableActor, settings: dict[str, Any]) -> None:
        self.actor, self.settings = actor, settings
        actor.begin(settings)

    def submit(self, weights: dict[str, Any]) -> None:
        self.actor.await_beginning()  # or a short run would skip most of its validations
        self.weights, self.answer = weights, self.actor.handle.score.remote(weights)

    def is_done(self) -> bool:
        return bool(ray.wait([self.answer], timeout=0)[0])

    def scores(self) -> dict[str, float]:
        while True:
            try:
                self._await_answer()
                return dict(self.actor.get(self.answer))
            except ActorDied as why:
                self.actor.replace(why, self.settings)
                self.submit(self.weights)

    def _await_answer(self) -> None:
        """The evaluator's batches count as the learner's, so that a long validation isn't taken for a hang."""
        beats = None
        while not ray.wait([self.answer], timeout=_LOOK_SECONDS)[0]:
            with contextlib.suppress(RayError):
                if beats != (beats := ray.get(self.actor.handle.beats.remote())):
                    heartbeat.beat()


class RayActorPool:
    def __init__(
        self,
        actors: list[RestartableActor],
        servers: list[RestartableActor],
        queue: ExperienceQueue,
        settings: dict[str, Any],
    ) -> None:
        self.actors, self.server, self.queue, self.settings = actors, next(iter(servers), None), queue, settings
        self.unsent: list[dict[Any, Any]] = [{} for _ in actors]  # writes to the cache that an actor hasn't had
        self.stored: dict[int, list[Any]] = {}  # each version's references
        self.answers: deque[tuple[Any, Any, Any]] = deque()  # each with the actor and the server that it is from
        self.newcomers: set[int] = set()
        for actor, buffer in zip(actors, queue.buffers, strict=True):
            actor.begin(settings, buffer, queue.cache)
        if self.server:
            for actor in actors:  # until they have begun, they may still be asking it about the trial before
                actor.await_beginning()
            self.server.begin(settings)
            self.server.await_beginning()

    def is_up(self, actor: int) -> bool:
        begun = self.actors[actor].begun
        if actor in self.newcomers and (not begun or ray.wait([begun], timeout=0)[0]):
            self.newcomers.remove(actor)
        return actor not in self.newcomers

    def send(self, request: ActRequest) -> None:
        for unsent in self.unsent if request.writes else ():
            unsent |= request.writes
        writes, self.unsent[request.actor] = self.unsent[request.actor], {}
        handle, server = self.actors[request.actor].handle, self.server and self.server.handle
        answer = handle.act.remote(request._replace(writes={}), self._weights(request.version), writes, server)
        self.answers.append((answer, handle, server))

    def count_ready(self) -> int:
        answers = [answer for answer, _, _ in self.answers]
        return len(ray.wait(answers, num_returns=len(answers), timeout=0)[0])

    def receive(self, request: ActRequest) -> ActResult | None:
        (answer, handle, server), actor = self.answers.popleft(), self.actors[request.actor]
        if handle is not actor.handle:  # its successor's buffer doesn't have this
            return None
        try:
            result: ActResult = pickle.loads(actor.get(answer))
        except RayTaskError:  # the user's own error, and no death
            raise
        except (ActorDied, RayError) as why:
            if self.server and isinstance(why, RayError) and server is self.server.handle:
                self.server.replace(why, self.settings)
                self.server.await_beginning()
            self._replace(request.actor, why)  # also if it lives, since it has changed its buffer by half a call
            return None
        if self.server and server is self.server.handle:
            self.server.losses = 0
        return result

    def _replace(self, actor: int, why: Exception) -> None:
        cache = dict(self.queue.cache)
        for request in self.queue.requests:
            cache |= request.writes
        self.actors[actor].replace(why, self.settings, self.queue.buffers[actor], cache)
        self.unsent[actor] = {}
        self.newcomers.add(actor)

    def _weights(self, version: int) -> list[Any]:
        if version not in self.stored:
            weights, prefix = self.queue.weights[version], f"{self.queue.settings.server}."
            served = {name: one for name, one in weights.items() if self.server and name.startswith(prefix)}
            local = {name: one for name, one in weights.items() if name not in served}
            self.stored = {version: [ray.put(local), *([ray.put(served)] if self.server else [])]}
        return self.stored[version]
