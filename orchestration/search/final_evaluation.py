"""What follows the search: confirmation on fresh seeds, the refit, the test data, and the winner's figures."""

from orchestration.errors import cause_of
from orchestration.records import standings
from orchestration.records.recorder import Recorder
from orchestration.records.trials import RunRecord
from orchestration.search.plan import SearchPlan
from orchestration.trial.messages import RunId, Task


class FinalEvaluation:
    def __init__(self, plan: SearchPlan, recorder: Recorder) -> None:
        self.search, self.refits = plan.experiment.search, plan.experiment.refit
        self.recorder, self.ledger = recorder, recorder.ledger
        self.has_test_data, self.has_figures = (task in plan.runner.final_tasks for task in ("test", "figures"))
        self.has_baseline = "baseline" in plan.runner.final_tasks
        self.has_begun = False
        self.tasks: list[tuple[Task, RunRecord]] = []

    def begin(self) -> list[RunId]:
        """Fills `tasks`, and returns the runs that are still to be trained."""
        self.has_begun = True
        ledger = self.ledger
        self.tasks = [("test", run) for run in standings.selected(ledger) if self.has_test_data and not run.is_tested]
        if self.has_baseline:
            self.tasks += [("baseline", run) for run in standings.on_each_fold(ledger) if run.baseline is None]
        if (
            self.has_figures
            and (best := ledger.best)
            and best.lead.best
            and ledger.figures_checkpoint != best.lead.best.checkpoint
        ):
            self.tasks.append(("figures", best.lead))
        return [*self._refit(), *self._confirmations()]

    def follow_refit(self, refit: RunRecord) -> None:
        if refit.state == "finished" and self.has_test_data and not refit.is_tested:
            self.tasks.append(("test", refit))

    @property
    def error(self) -> str | None:
        refit = (best := self.ledger.best) and best.refit
        return f"The refit failed: {cause_of(refit.error)}" if self.refits and refit and refit.error else None

    def _refit(self) -> list[RunId]:
        if not (self.refits and (best := self.ledger.best)):
            return []
        if not best.refit:
            self.recorder.record("refit", trial=best.number)
        assert best.refit
        self.follow_refit(best.refit)
        return [] if best.refit.has_ended else [best.refit.id]

    def _confirmations(self) -> list[RunId]:
        ledger, search = self.ledger, self.search
        if not (search and search.confirm):
            return []
        leaders = ledger.ranked(search.confirm_top)
        for trial in leaders:
            if len(trial.confirmations) < search.confirm * ledger.design.splits:
                self.recorder.record("confirm", trial=trial.number, seeds=search.confirm)
        return [run.id for trial in leaders for run in trial.confirmations if not run.has_ended]
