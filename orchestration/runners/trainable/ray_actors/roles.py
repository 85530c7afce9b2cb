"""What the Ray actors beside a learner run. Like the learner, they stay warm from one trial to the next."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import ray
import torch
from ray import cloudpickle
from ray.exceptions import RayError

from orchestration import devices
from orchestration.backends.ray.prints import PrintCapture
from orchestration.data.transfer import to_device
from orchestration.devices import CPU
from orchestration.errors import InputError, SettingError, describe
from orchestration.ranks import Ranks
from orchestration.records.user_mlflow import inbox_for
from orchestration.runners.trainable.cohort_builder import CohortBuilder
from orchestration.training.actor_learner.policy import ActRequest, Policy
from orchestration.training.artifacts import collecting
from orchestration.training.evaluation.scoring import evaluate
from orchestration.training.loading.workload import Job
from orchestration.training.model.modes import torch_settings
from orchestration.trial.heartbeat import heartbeat
from orchestration.trial.messages import RunId, RunSpec
from orchestration.trial.runner import HelperContext


class Reply(NamedTuple):
    value: Any
    printed: str
    artifacts: dict[str, bytes]


def replying(method: Callable[..., Any]) -> Callable[..., Reply]:
    """What the user's code prints, hands in or raises goes to the learner, which passes it on as its own."""

    @functools.wraps(method)
    def call(self: Role, *arguments: Any) -> Reply:
        try:
            return Reply(method(self, *arguments), self.prints.take(), self.take_artifacts(False))
        except RayError, InputError:
            raise
        except Exception as error:
            raise InputError(describe(error)) from None

    return call


class Role:
    def __init__(self, job: Job, context: HelperContext) -> None:
        os.environ.update(context.variables)
        self.job, self.threads, self.gpus = job, max(1, int(context.cpus)), context.gpus
        self.device = devices.best_device() if self.gpus else CPU
        self.builder = CohortBuilder(job, Ranks(self.device), context.shared_data)
        self.prints = PrintCapture()
        self.trial = ExitStack()

    def enter(self, settings: dict[str, Any]) -> None:
        self.trial.close()
        if self.gpus and (why := devices.why_no_gpu()):
            raise InputError(f"The GPU of an actor, evaluator or server can't be used: {why}.")
        self.trial.enter_context(devices.memory_share(self.device, self.gpus))
        self.take_artifacts = self.trial.enter_context(collecting(inbox_for(self.job.source)))
        self.trial.enter_context(torch_settings(self.builder.workloads.typed(settings)))
        torch.set_num_threads(self.threads)


class EvaluatorRole(Role):
    @replying
    def begin(self, settings: dict[str, Any]) -> None:
        self.enter(settings)
        self.run = self.builder.build(RunSpec(RunId(0), settings))

    @replying
    def score(self, weights: dict[str, Any]) -> dict[str, float]:
        self.run.load_weights(weights)
        return evaluate(self.run, "val", self.run.experiment.trainer.val_batches)

    @ray.method(concurrency_group="heartbeat")
    def beats(self) -> int:
        return heartbeat.beats


class ActorRole(Role):
    @replying
    def begin(self, settings: dict[str, Any], buffer: dict[Any, Any], cache: dict[Any, Any]) -> None:
        self.enter(settings)
        experiment, workload = self.builder.workloads.prepare(settings)
        self.policy, self.buffer, self.cache = Policy(experiment, workload, self.device), buffer, cache
        self.served: list[torch.nn.Module] = []
        if experiment.actors.server:
            served = self.policy.model.get_submodule(experiment.actors.server)
            served.forward, self.served = self._ask_server, list(served.modules())
            for module in self.served:  # without weights here, any use but a call is an error, and not stale
                for name, _ in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                    delattr(module, name)
            for hooks in (served._forward_pre_hooks, served._forward_hooks):  # the server runs them
                hooks.clear()

    @replying
    def act(self, request: ActRequest, weights: list[Any], writes: dict[Any, Any], server: Any) -> bytes:
        """`weights` are references, so that a version is fetched once: this actor's part, and the server's."""
        if self.policy.version != request.version:
            self.policy.load(request.version, ray.get(weights[0]))
        self.cache |= writes
        self.server, self.served_weights = server, weights[1:]
        self.server_batches: list[int] = []
        try:
            result = self.policy.act(request, self.buffer, self.cache)
        except AttributeError as error:
            if any(error.obj is module for module in self.served):
                raise SettingError("actors.server", f"names a module that act() may only call: {error}.") from None
            raise
        logged = result.logged + [("server_batch", float(size)) for size in self.server_batches]
        # As bytes, since Ray would hand the learner read-only NumPy arrays.
        return bytes(cloudpickle.dumps(result._replace(experience=to_device(result.experience, CPU), logged=logged)))

    def _ask_server(self, *arguments: Any, **keywords: Any) -> Any:
        inputs = to_device((arguments, keywords), CPU)
        output, requests = ray.get(self.server.ask.remote(self.policy.version, self.served_weights, inputs))
        self.server_batches.append(requests)
        return to_device(output, self.device)
