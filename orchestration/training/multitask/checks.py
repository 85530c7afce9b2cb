"""The settings that can't go with several tasks."""

from orchestration.config.experiment import Experiment, TaskSettings
from orchestration.errors import SettingError
from orchestration.training.loading.workload import Workload


def require_fit_for_tasks(workload: Workload, experiment: Experiment) -> None:
    if not workload.tasks:
        if experiment.tasks != TaskSettings():
            raise SettingError(
                "tasks", "is for a trainable whose data() returns Tasks, such as tabular with several targets."
            )
        return
    for key in filter(lambda key: getattr(experiment, key), ("curriculum", "sources", "inference")):
        raise SettingError(key, "can't go with several tasks.")
    for method in filter(workload.overrides, ("parameters", "evaluation_model")):
        raise SettingError("trainable", f"has Tasks, so it can't have a {method}() of its own: heads come and go.")
