"""A searcher or a scheduler may refuse its settings, and should do so before there is a folder."""

from orchestration.config.search import ALGORITHMS
from orchestration.search.plan import SearchPlan
from orchestration.search.suggestions import make_searcher


def check_searcher_and_scheduler(plan: SearchPlan) -> None:
    search = plan.experiment.search
    if search and search.algorithm not in ALGORITHMS:
        make_searcher(plan, str)
    if search and search.scheduler.name not in ("none", "budget", "asha", "median"):
        from orchestration.search.schedulers import make_scheduler  # imports Tune

        make_scheduler(plan)
