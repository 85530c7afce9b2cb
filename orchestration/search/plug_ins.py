"""A searcher or a scheduler may refuse its settings, and should do so before there is a folder."""

from orchestration.config.search import ALGORITHMS
from orchestration.planning.plan import Plan


def try_plug_ins(plan: Plan) -> None:
    search = plan.experiment.search
    with plan.project.document.blame():
        if search and search.algorithm not in ALGORITHMS:
            from orchestration.search.suggestions import make_searcher

            make_searcher(plan)
        if search and search.scheduler.name not in ("none", "asha", "median"):
            from orchestration.search.schedulers import make_scheduler

            make_scheduler(plan)
