"""What the driver knows about trials of a function or a command."""

from collections.abc import Callable
from functools import partial
from typing import Any

from orchestration.config import command
from orchestration.planning.code_plan import CodePlan, working_folder
from orchestration.runners.existing_code.command import CommandRunner
from orchestration.runners.existing_code.function import FunctionRunner
from orchestration.runners.existing_code.job import CodeJob
from orchestration.trial.runner import Runner, RunnerPlan, WorkerContext


class ExistingCodePlan(RunnerPlan):
    fusion_obstacle = "your code runs its own loop"
    can_ever_fuse = False
    shared_bytes = 0

    def __init__(self, plan: CodePlan) -> None:
        self.project, self.experiment = plan.project, plan.experiment
        self.may_use_ray = not self.experiment.command

    def settings_of(self, params: dict[str, Any], replicate: int, halvings: int) -> dict[str, Any]:
        return self.project.settings_of(params, replicate)

    def runner_factory(self) -> Callable[[WorkerContext], Runner]:
        experiment, resources = self.experiment, self.experiment.resources
        # Code that reports only at its end may be silent for hours, so silence counts only under the user's own limit.
        timeout = resources.timeout.amount if "timeout" in resources.model_fields_set else None
        folder = str(working_folder(self.project.document))
        if not experiment.command:
            return partial(FunctionRunner, CodeJob(experiment.name, self.project.source, folder, timeout))
        job = CodeJob(experiment.name, self.project.source, folder, timeout, shows_output=not experiment.search)
        return partial(CommandRunner, job, command.split(experiment.command))
