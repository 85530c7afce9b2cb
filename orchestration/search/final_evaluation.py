"""What follows the search: confirmation on fresh seeds, then the test data, then the winner's figures."""

from typing import Literal

from orchestration.records import standings
from orchestration.records.recorder import Recorder
from orchestration.records.trials import RunRecord
from orchestration.search.plan import SearchPlan
from orchestration.trial.messages import RunId

Task = tuple[Literal["test", "figures"], RunRecord]


class FinalEvaluation:
    def __init__(self, plan: SearchPlan, recorder: Recorder) -> None:
        self.search = plan.experiment.search
        self.recorder, self.ledger = recorder, recorder.ledger
        self.has_test_data, self.has_figures = (task in plan.runner.final_tasks for task in ("test", "figures"))
        self.has_begun = False
        self.tasks: list[Task] = []

    def begin(self) -> list[RunId]:
        """Fills `tasks`, and returns the runs that confirm the leaders."""
        self.has_begun = True
        ledger, search = self.ledger, self.search
        self.tasks = [("test", run) for run in standings.selected(ledger) if self.has_test_data and not run.is_tested]
        if (
            self.has_figures
            and (best := ledger.best)
            and best.lead.best
            and ledger.figures_checkpoint != best.lead.best.checkpoint
        ):
            self.tasks.append(("figures", best.lead))
        if not (search and search.confirm):
            return []
        leaders = ledger.ranked(search.confirm_top)
        for trial in leaders:
            if len(trial.confirmations) < search.confirm * ledger.design.splits:
                self.recorder.record("confirm", trial=trial.number, seeds=search.confirm)
        return [run.id for trial in leaders for run in trial.confirmations if not run.has_ended]
