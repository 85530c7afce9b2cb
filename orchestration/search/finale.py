"""What follows the search: confirmation on fresh seeds, then the test data, then the winner's figures."""

from typing import Literal

from orchestration.messages import RunId
from orchestration.planning.plan import Plan
from orchestration.records import standings
from orchestration.records.recorder import Recorder
from orchestration.records.trials import Replicate
from orchestration.training.trainable import overrides

Task = tuple[Literal["test", "figures"], Replicate]


class Finale:
    def __init__(self, plan: Plan, recorder: Recorder) -> None:
        self.search = plan.experiment.search
        self.recorder, self.ledger = recorder, recorder.ledger
        self.has_test_data = bool(plan.workload.sources_with("test"))
        self.has_figures = (
            plan.workload.splits.val is not None
            and not plan.workload.tasks
            and overrides(plan.workload.new_trainable(), "figures")
        )
        self.has_begun = False
        self.tasks: list[Task] = []

    def begin(self) -> list[RunId]:
        """Fills `tasks`, and returns the trainings that confirm the leaders."""
        self.has_begun = True
        ledger, search = self.ledger, self.search
        self.tasks = [("test", one) for one in standings.selected(ledger) if self.has_test_data and not one.is_tested]
        if (
            self.has_figures
            and (best := ledger.best)
            and best.lead.best
            and ledger.pictured != best.lead.best.checkpoint
        ):
            self.tasks.append(("figures", best.lead))
        if not (search and search.confirm):
            return []
        leaders = ledger.ranked(search.confirm_top)
        for trial in leaders:
            if len(trial.confirmations) < search.confirm * ledger.design.splits:
                self.recorder.record("confirm", trial=trial.number, seeds=search.confirm)
        return [one.id for trial in leaders for one in trial.confirmations if not one.has_ended]
