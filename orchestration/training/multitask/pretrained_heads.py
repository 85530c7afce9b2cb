"""Which head of the pretrained model each task starts from."""

from collections.abc import Callable

from torch import nn

from orchestration.config.experiment import Experiment
from orchestration.errors import SettingError, suggest
from orchestration.training.loading.workload import Workload
from orchestration.training.model.weights import Fit, head_donors, load_pretrained, some
from orchestration.training.trainable import Trainable


class PretrainedHeads:
    def __init__(self, experiment: Experiment, workload: Workload, trainable: Trainable) -> None:
        self.settings, self.tasks, self.trainable = experiment.tasks, workload.tasks, trainable
        location, wanted = experiment.trainer.pretrained, self.settings.head_from
        self.saved = head_donors(location) if location and self.tasks else {}
        if wanted and wanted not in self.saved:
            problem = f"should name a task of trainer.pretrained. {suggest(wanted, self.saved)}"
            raise SettingError("tasks.head_from", problem)

    def load(self, task: str, head: nn.Module) -> Fit | None:
        donor = self.saved.get(self.settings.head_from or task)
        return load_pretrained(head, donor(), self.trainable, self.tasks[task].splits.info) if donor else None

    def describe_fits(self, build: Callable[[str], nn.Module]) -> list[str]:
        """Tries every head. One of the same name may have other classes now, but one that is asked for has to fit."""
        tasks_by_outcome: dict[str, list[str]] = {}
        for task in self.tasks:
            fit = self.load(task, head := build(task))
            if not head.state_dict():
                continue
            is_whole = fit and len(fit.loaded) == fit.total
            outcome = "fit whole." if is_whole else f"fit {fit}" if fit else "are new."
            if self.settings.head_from and fit and not fit.loaded:
                raise SettingError("tasks.head_from", f"names a head that doesn't fit {task}'s.{fit.misfits}")
            if self.settings.freeze == "heads" and not is_whole:
                fix = "" if fit else " Name a task in tasks.head_from."
                raise SettingError("tasks.freeze", f"would keep random weights: those of {task} {outcome}{fix}")
            tasks_by_outcome.setdefault(outcome, []).append(task)
        return [f"The weights of the heads {some(tasks)} {outcome}" for outcome, tasks in tasks_by_outcome.items()]
