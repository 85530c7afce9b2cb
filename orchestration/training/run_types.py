"""Chooses the kind of run. The loop itself treats all kinds alike."""

from orchestration.config.experiment import Experiment
from orchestration.errors import SettingError
from orchestration.ranks import Ranks
from orchestration.training.actor_learner.checks import has_evaluator
from orchestration.training.actor_learner.run import LearnerRun
from orchestration.training.curriculum.run import CurriculumRun
from orchestration.training.loading.workload import Workload
from orchestration.training.model.frozen import WeightPool
from orchestration.training.multitask.run import MultitaskRun
from orchestration.training.run import Run
from orchestration.training.sharding import require_fit_for_sharding
from orchestration.trial.messages import RunId


def run_type(experiment: Experiment, workload: Workload) -> type[Run]:
    """Loading the data has refused any combination of these."""
    require_fit_for_sharding(experiment, workload)
    if workload.tasks:
        return MultitaskRun
    if workload.acts:
        return LearnerRun
    return CurriculumRun if experiment.curriculum else Run


def new_run(
    run_id: RunId,
    experiment: Experiment,
    workload: Workload,
    ranks: Ranks,
    channels_last: bool = False,
    pool: WeightPool | None = None,
) -> Run:
    run = run_type(experiment, workload)(run_id, experiment, workload, ranks, channels_last, pool)
    if has_evaluator(experiment, workload) and any(schedule.metric for schedule in run.schedules.values()):
        problem = "needs each validation's score at once, and an evaluator's comes late."
        raise SettingError("lr_scheduler", f"{problem} Set trainer.evaluator to false.")
    return run
