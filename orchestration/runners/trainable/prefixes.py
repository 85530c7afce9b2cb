"""How far two trials train alike. Each validation gets a digest of everything that has led up to it."""

import hashlib
import warnings
from typing import Any

import torch

from orchestration.config import keys
from orchestration.config.experiment import Experiment, Optimizer
from orchestration.config.space import point_key
from orchestration.config.values import names_code
from orchestration.errors import InputError
from orchestration.planning.plan import CPU, Plan
from orchestration.ranks import Ranks
from orchestration.training.curriculum.stages import StagePlan
from orchestration.training.loading.cache import WorkloadCache
from orchestration.training.optim.optimizers import build_optimizer
from orchestration.training.optim.schedules import Schedule
from orchestration.training.run_types import new_run
from orchestration.training.timeline import Timeline
from orchestration.trial.messages import RunId

Chain = dict[int, bytes]  # by step
_MAY_DIFFER_LATER = ("curriculum", "lr_scheduler", "trainer.epochs", "trainer.steps")
_MOST_SIMULATED_STEPS = 1_000_000


class TrainablePrefixes:
    def __init__(self, plan: Plan) -> None:
        self.project = plan.project
        self.workloads = WorkloadCache(plan.job, lambda: plan.workload)
        self.rates: dict[Any, Chain] = {}

    def may_differ_later(self, key: str) -> bool:
        return any(keys.is_within(key, section) for section in _MAY_DIFFER_LATER)

    def digests(self, params: dict[str, Any], replicate: int) -> Chain:
        """Empty for settings that are wrong, which the trial itself will report."""
        try:
            experiment, workload = self.workloads.prepare(self.project.settings_of(params, replicate))
            stages = StagePlan(experiment, workload, has_batch_norm=False)
            if StagePlan(experiment, workload, has_batch_norm=True).timeline != stages.timeline:
                stages = new_run(RunId(0), experiment.for_dry_run(), workload, Ranks(CPU)).stages
            rates = self._rates(experiment, stages.timeline)
        except InputError, ValueError:
            return {}
        # A later stage can add a source, and so change the preprocessing, what is validated, and the loss's weights.
        early = {key: value for key, value in params.items() if not self.may_differ_later(key)}
        start = point_key(early), replicate, list(workload.sources), workload.class_weights
        running, chain = hashlib.sha256(repr(start).encode()), {}
        for step in stages.timeline.validation_steps:
            stage = stages.at(step)  # each stage ends in a validation, so none is passed over
            written = stage.settings
            how = list(written.weights.items()), written.lr, written.sequence_length, stage.order.batch_size
            running.update(repr((step, stages.planned.index(stage), stage.start, how, rates[step])).encode())
            chain[step] = running.digest()
        return chain

    def _rates(self, experiment: Experiment, timeline: Timeline) -> Chain:
        """Runs the schedule on stand-in parameters. One that follows a metric is compared by its settings."""
        key = repr((experiment.lr_scheduler, experiment.optimizer, experiment.optimizers)), timeline
        if key in self.rates:
            return self.rates[key]
        chosen, steps = experiment.lr_scheduler, timeline.validation_steps
        optimizers = [
            _stand_in(settings) for settings in (experiment.optimizer, *experiment.optimizers.values()) if chosen
        ]
        schedules = [Schedule(experiment, optimizer, timeline) for optimizer in optimizers]
        if not chosen or schedules[0].metric or names_code(chosen.name) or timeline.total > _MOST_SIMULATED_STEPS:
            follows_the_length = chosen and not schedules[0].metric
            return dict.fromkeys(steps, repr((chosen, follows_the_length and timeline)).encode())

        groups, running, found = (
            [group for optimizer in optimizers for group in optimizer.param_groups],
            hashlib.sha256(),
            {},
        )
        with warnings.catch_warnings(action="ignore"):  # torch expects optimizer steps between these
            for step in range(1, timeline.total + 1):
                running.update(
                    repr([(group.get("lr"), group.get("momentum"), group.get("betas")) for group in groups]).encode()
                )
                if timeline.validates(step):
                    found[step] = running.digest()
                for schedule in schedules:
                    schedule.advance(step, None)
        return self.rates.setdefault(key, found)


def _stand_in(chosen: Optimizer) -> torch.optim.Optimizer:
    settings = [{}, *(group.model_extra or {} for group in chosen.groups)]
    return build_optimizer(
        "optimizer", chosen, [{"params": [torch.nn.Parameter(torch.zeros(2, 2))], **group} for group in settings]
    )
