"""One process that runs a module for all of a trial's actors, joining their requests into larger batches."""

import asyncio
import contextlib
import pickle
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from orchestration.data.transfer import to_device
from orchestration.errors import SettingError
from orchestration.runners.trainable.ray_actors.roles import CPU, Reply, Role
from orchestration.training.actor_learner.policy import Policy

_GATHER_SECONDS = 0.002


class Request(NamedTuple):
    version: int
    weights: list[Any]
    leaves: list[Any]
    structure: Any
    answer: asyncio.Future[tuple[Any, int]]

    @property
    def kind(self) -> tuple[Any, ...]:
        """Requests can be joined if they differ in nothing but their rows."""
        shapes = [
            (leaf.shape[1:], leaf.dtype) if isinstance(leaf, Tensor) else pickle.dumps(leaf) for leaf in self.leaves
        ]
        return self.version, repr(self.structure), *shapes

    @property
    def rows(self) -> int:
        rows = {len(leaf) if leaf.dim() else None for leaf in self.leaves if isinstance(leaf, Tensor)}
        if len(rows) != 1 or not (count := rows.pop()):
            raise SettingError("actors.server", "names a module whose inputs aren't tensors with one number of rows.")
        return count


class ServerRole(Role):
    async def begin(self, settings: dict[str, Any]) -> Reply:
        self.enter(settings)
        experiment, workload = self.builder.workloads.prepare(settings)
        self.policy, self.actors = Policy(experiment, workload, self.device), experiment.actors.count
        self.module = self.policy.model.get_submodule(experiment.actors.server or "")
        self.waiting: list[Request] = []
        self.all_have_asked = asyncio.Event()
        return Reply(None, self.prints.take(), {})

    async def ask(self, version: int, weights: list[Any], inputs: Any) -> tuple[Any, int]:
        """The module's output, and how many requests shared its batch."""
        request = Request(version, weights, *tree_flatten(inputs), asyncio.get_running_loop().create_future())
        self.waiting.append(request)
        if len(self.waiting) >= self.actors:
            self.all_have_asked.set()
        if len(self.waiting) == 1:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.all_have_asked.wait(), _GATHER_SECONDS)
            requests, self.waiting = self.waiting, []
            self.all_have_asked.clear()
            for kind in dict.fromkeys(one.kind for one in requests):
                await self._answer([one for one in requests if one.kind == kind])
        return await request.answer

    async def _answer(self, requests: list[Request]) -> None:
        try:
            weights = await requests[0].weights[0] if self.policy.version != requests[0].version else None
            if weights is not None:
                self.policy.load(requests[0].version, weights)
            for request, output in zip(requests, self._run(requests), strict=True):
                request.answer.set_result((output, len(requests)))
        except Exception as error:
            for request in requests:
                request.answer.set_exception(error)

    def _run(self, requests: list[Request]) -> list[Any]:
        rows = [request.rows for request in requests]
        columns = zip(*(request.leaves for request in requests), strict=True)
        joined = [torch.cat(column) if isinstance(column[0], Tensor) else column[0] for column in columns]
        arguments, keywords = to_device(tree_unflatten(joined, requests[0].structure), self.device)
        with torch.no_grad(), self.policy.precision():
            output = self.module(*arguments, **keywords)
        if any(leaf.shape[:1] != (sum(rows),) for leaf in tree_flatten(output)[0] if isinstance(leaf, Tensor)):
            raise SettingError("actors.server", "names a module whose outputs don't have a row for each input row.")
        return [_rows_of(output, end - count, end) for count, end in zip(rows, accumulate(rows), strict=True)]


def _rows_of(output: Any, start: int, end: int) -> Any:
    """Copies, since a view would be sent with the whole batch."""
    return tree_map_only(Tensor, lambda leaf: leaf[start:end].to(CPU, copy=True), output)
