"""Carries out `orchestrate stop` and `orchestrate add`, in the command that trains."""

import contextlib
import time
from typing import TYPE_CHECKING, Any

from orchestration.config.space import applicable, point_key
from orchestration.errors import InputError
from orchestration.records import requests
from orchestration.records.requests import Request
from orchestration.records.trials import Trial
from orchestration.trial.messages import RunId

if TYPE_CHECKING:
    from orchestration.search.coordinator import Coordinator

_SECONDS_BETWEEN_LOOKS = 1.0


class Steering:
    def __init__(self, coordinator: Coordinator) -> None:
        self.coordinator, self.plan = coordinator, coordinator.plan
        self.recorder, self.ledger = coordinator.recorder, coordinator.ledger
        self.look_at = 0.0

    def take_requests(self, is_opening: bool = False) -> None:
        if time.monotonic() < self.look_at:
            return
        self.look_at, found = time.monotonic() + _SECONDS_BETWEEN_LOOKS, []
        with contextlib.suppress(OSError):  # the next write will tell if the storage is gone for good
            found = list(requests.pending(self.recorder.folder))
        for name, request in found:
            if request.action == "add" and self.coordinator.final.has_begun:
                continue  # it is for the next command
            is_for_an_earlier_command = is_opening and request == Request(action="stop")
            if name not in self.ledger.answers and not is_for_an_earlier_command:
                self._answer(name, request)
                self.recorder.commit()
            requests.remove(self.recorder.folder, name)

    def _answer(self, name: str, request: Request) -> None:
        try:
            if request.action == "add":
                text, trial = self._add(request)
            else:
                text, trial = self._stop(request.trial), request.trial
            self.coordinator.progress.say(text)
            self.recorder.record("answer", request=name, text=text, number=trial, is_refusal=False)
        except InputError as refusal:
            self.coordinator.progress.warn(f"A request to {request.action} was refused: {refusal}")
            self.recorder.record("answer", request=name, text=str(refusal), number=None, is_refusal=True)

    def _stop(self, number: int | None) -> str:
        if number is None:
            self.coordinator.signal.request()
            return "Stopping on request, after a checkpoint."
        if (trial := self._trial(number)).has_ended:
            return f"Trial {number} has already ended: it is {trial.state}."
        self.recorder.record("verdict", trial=number, verdict="pruned", validation=trial.last_rung, by_user=True)
        self.coordinator.reconsider(number)
        return f"Trial {number} is stopped on request, at step {trial.step}."

    def _add(self, request: Request) -> tuple[str, int | None]:
        if self.coordinator.scheduling.population_end:
            raise InputError("This sweep's scheduler works on one fixed population, so no trial can be added.")
        donor = None if request.trial is None else self._trial(request.trial)
        params = self._completed(request.params, donor or self.ledger.best)
        twin = next((one for one in self.ledger.trials.values() if point_key(one.params) == point_key(params)), None)
        if twin and not donor:
            raise InputError(f"Trial {twin.number} has these settings already.")
        self.plan.runner.settings_of(params, 0, 0)  # refuses values that the trainable doesn't take
        originals = self._weights_of(donor, params) if donor else []

        number = self.coordinator.queue.reserve_number()
        starts = [
            RunId(number, index).copy_of(0, RunId(request.trial or 0), one) for index, one in enumerate(originals)
        ]
        for original, copy in zip(originals, starts, strict=True):
            self.recorder.adopt(self.recorder.folder / original, self.ledger.side_files.get(original, ()), number, copy)
        self.recorder.record("trial", trial=number, params=params, added={"donor": request.trial, "weights": starts})
        self.coordinator.scheduling.suggestions.accept(number, params)
        self.coordinator.reconsider(number)
        source = f", from the best weights of trial {donor.number}" if donor else ""
        return f"Added trial {number}{source}: {' '.join(f'{key}={value}' for key, value in params.items())}", number

    def _completed(self, given: dict[str, Any], like: Trial | None) -> dict[str, Any]:
        """Searched keys that aren't given are as in the other trial, or else as in the file."""
        space = self.plan.space
        params = applicable(space, self.plan.own_values | (like.best_params if like else {}) | given)
        for key in given.keys() - params.keys():
            raise InputError(f"{key} applies only when {space[key].when}.")
        return params

    def _weights_of(self, donor: Trial, params: dict[str, Any]) -> list[str]:
        """A checkpoint for each replicate."""
        names = [run.best.checkpoint for run in donor.replicates if run.best]
        if len(names) < len(donor.replicates):
            raise InputError(f"Trial {donor.number} hasn't been validated yet.")
        if not set(names) <= self.recorder.retention.kept:
            raise InputError(
                f"Trial {donor.number} has no checkpoint any more. Only the checkpoint.keep best keep theirs."
            )
        ours, theirs = (self.plan.runner.settings_of(one, 0, 0) for one in (params, donor.best_params))
        if ours.get("data") != theirs.get("data"):
            raise InputError(
                f"Trial {donor.number} has other data settings, and may have trained on the held-out rows."
            )
        return names

    def _trial(self, number: int) -> Trial:
        if number not in self.ledger.trials:
            raise InputError(f"There is no trial {number} yet.")
        return self.ledger.trials[number]
