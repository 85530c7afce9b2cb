"""The Ray actors that work beside one learner: their reservation, and replacing those that die."""

import contextlib
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from orchestration.cluster.capacity import Needs
from orchestration.cluster.roles import ActorRole, EvaluatorRole, Reply
from orchestration.cluster.server import ServerRole
from orchestration.config.experiment import Resources
from orchestration.errors import InputError
from orchestration.training.acting.crew import Crew
from orchestration.training.acting.player import Harvest, Ticket
from orchestration.training.artifacts import log_artifact
from orchestration.training.profiling import pulse

_ROLES: dict[str, Any] = {
    "actors": ray.remote(ActorRole),
    "server": ray.remote(ServerRole),
    "evaluator": ray.remote(concurrency_groups={"pulse": 1})(EvaluatorRole),  # type: ignore[call-overload]
}
_RESERVE_SECONDS = 60
_LOOK_SECONDS = 1.0


class Lost(Exception):
    pass


class Seat:
    """One role, and whichever Ray actor fills it now."""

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
            except Lost as why:
                self.replace(why, *self.arguments)

    def get(self, reference: Any = None) -> Any:
        """An error in the user's code is raised as it was there."""
        try:
            begun, self.begun = self.begun, None
            for own in filter(None, (begun, reference)):
                reply: Reply = ray.get(own)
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
            raise Lost(str(error).strip().splitlines()[0]) from None
        self.losses *= reference is None
        return reply.value if reference else None

    def replace(self, why: Exception, *arguments: Any) -> None:
        self.losses += 1
        if self.losses > self.retries:
            raise InputError(f"{self.name} has died {self.losses} times in a row (resources.retries): {why}")
        print(f"{self.name} has died, and is being replaced.")
        ray.kill(self.handle)
        self.handle = self.start()
        self.begin(*arguments)


class Company:
    def __init__(self, needs: Needs, mark: int, *arguments: Any) -> None:
        # A learner that waited for ever would keep its own reservation from whoever holds the rest.
        self.reservation = placement_group([helper.bundle | {"memory": mark} for helper in needs.helpers])
        if not self.reservation.wait(_RESERVE_SECONDS):
            self.close()
            raise TimeoutError("Reserving room for the learner's helpers timed out.")

        def starter(index: int) -> Callable[[], Any]:
            role, cpus, gpus = needs.helpers[index]
            place = PlacementGroupSchedulingStrategy(self.reservation, index)
            kind = _ROLES[role].options(num_cpus=cpus, num_gpus=gpus, memory=1, scheduling_strategy=place)
            return lambda: kind.remote(*arguments, cpus, gpus)

        self.seats: dict[str, list[Seat]] = {role: [] for role in _ROLES}
        for index, helper in enumerate(needs.helpers):
            name = f"Actor {index}" if helper.role == "actors" else f"The {helper.role}"
            self.seats[helper.role].append(Seat(name, starter(index)))

    def close(self) -> None:
        remove_placement_group(self.reservation)

    def troupe(self, crew: Crew, settings: dict[str, Any]) -> RayTroupe:
        return RayTroupe(self._seats("actors", settings), self._seats("server", settings), crew, settings)

    def evaluator(self, settings: dict[str, Any]) -> RayEvaluator:
        return RayEvaluator(self._seats("evaluator", settings)[0], settings)

    def _seats(self, role: str, settings: dict[str, Any]) -> list[Seat]:
        for seat in self.seats[role]:
            seat.losses, seat.retries = 0, Resources(**settings.get("resources") or {}).retries
        return self.seats[role]


class RayEvaluator:
    def __init__(self, seat: Seat, settings: dict[str, Any]) -> None:
        self.seat, self.settings = seat, settings
        seat.begin(settings)

    def submit(self, weights: dict[str, Any]) -> None:
        self.seat.await_beginning()  # or a short run would skip most of its validations
        self.weights, self.answer = weights, self.seat.handle.score.remote(weights)

    def is_done(self) -> bool:
        return bool(ray.wait([self.answer], timeout=0)[0])

    def scores(self) -> dict[str, float]:
        while True:
            try:
                self._await_answer()
                return dict(self.seat.get(self.answer))
            except Lost as why:
                self.seat.replace(why, self.settings)
                self.submit(self.weights)

    def _await_answer(self) -> None:
        """The evaluator's batches count as the learner's, so that a long validation isn't taken for a hang."""
        beats = None
        while not ray.wait([self.answer], timeout=_LOOK_SECONDS)[0]:
            with contextlib.suppress(RayError):
                if beats != (beats := ray.get(self.seat.handle.beats.remote())):
                    pulse.beat()


class RayTroupe:
    def __init__(self, actors: list[Seat], servers: list[Seat], crew: Crew, settings: dict[str, Any]) -> None:
        self.actors, self.server, self.crew, self.settings = actors, next(iter(servers), None), crew, settings
        self.unsent: list[dict[Any, Any]] = [{} for _ in actors]  # writes to the cache that an actor hasn't had
        self.stored: dict[int, list[Any]] = {}  # each version's references
        self.answers: deque[tuple[Any, Any, Any]] = deque()  # each with the actor and the server that it is from
        self.newcomers: set[int] = set()
        for seat, buffer in zip(actors, crew.buffers, strict=True):
            seat.begin(settings, buffer, crew.cache)
        if self.server:
            for seat in actors:  # until they have begun, they may still be asking it about the trial before
                seat.await_beginning()
            self.server.begin(settings)
            self.server.await_beginning()

    def is_up(self, actor: int) -> bool:
        begun = self.actors[actor].begun
        if actor in self.newcomers and (not begun or ray.wait([begun], timeout=0)[0]):
            self.newcomers.remove(actor)
        return actor not in self.newcomers

    def send(self, ticket: Ticket) -> None:
        for unsent in self.unsent if ticket.writes else ():
            unsent |= ticket.writes
        writes, self.unsent[ticket.actor] = self.unsent[ticket.actor], {}
        handle, server = self.actors[ticket.actor].handle, self.server and self.server.handle
        answer = handle.play.remote(ticket._replace(writes={}), self._weights(ticket.version), writes, server)
        self.answers.append((answer, handle, server))

    def count_ready(self) -> int:
        answers = [answer for answer, _, _ in self.answers]
        return len(ray.wait(answers, num_returns=len(answers), timeout=0)[0])

    def receive(self, ticket: Ticket) -> Harvest | None:
        (answer, handle, server), seat = self.answers.popleft(), self.actors[ticket.actor]
        if handle is not seat.handle:  # its successor's buffer doesn't have this
            return None
        try:
            harvest: Harvest = pickle.loads(seat.get(answer))
        except RayTaskError:  # the user's own error, and no death
            raise
        except (Lost, RayError) as why:
            if self.server and isinstance(why, RayError) and server is self.server.handle:
                self.server.replace(why, self.settings)
                self.server.await_beginning()
            self._replace(ticket.actor, why)  # also if it lives, since it has changed its buffer by half a call
            return None
        if self.server and server is self.server.handle:
            self.server.losses = 0
        return harvest

    def _replace(self, actor: int, why: Exception) -> None:
        cache = dict(self.crew.cache)
        for ticket in self.crew.tickets:
            cache |= ticket.writes
        self.actors[actor].replace(why, self.settings, self.crew.buffers[actor], cache)
        self.unsent[actor] = {}
        self.newcomers.add(actor)

    def _weights(self, version: int) -> list[Any]:
        if version not in self.stored:
            weights, prefix = self.crew.weights[version], f"{self.crew.settings.server}."
            served = {name: one for name, one in weights.items() if self.server and name.startswith(prefix)}
            own = {name: one for name, one in weights.items() if name not in served}
            self.stored = {version: [ray.put(own), *([ray.put(served)] if self.server else [])]}
        return self.stored[version]
