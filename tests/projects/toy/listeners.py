"""A Tune callback, scheduler and searcher that write down what they are shown."""

import inspect
import json
from pathlib import Path

import torch
from ray import tune
from ray.tune.execution.tune_controller import TuneController
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher


def note(what, **details):
    callers = [frame.frame.f_code for frame in inspect.stack(0)]
    by_tune = any(code.co_filename == inspect.getfile(TuneController) for code in callers)
    with open("heard.jsonl", "a") as file:
        print(json.dumps({"what": what, "by_tune": by_tune, **details}), file=file)


def about(trial):
    assert isinstance(trial, Trial)
    return {"id": trial.trial_id, "name": str(trial), "config": trial.config}


class Listener(tune.Callback):
    def __init__(self, greeting="", api_key=""):
        self.greeting, self.api_key = greeting, api_key

    def setup(self, **info):
        print(self.greeting)
        note("setup", total=info["total_num_samples"], key_length=len(self.api_key))

    def on_trial_start(self, iteration, trials, trial, **info):
        note("start", **about(trial))

    def on_trial_result(self, iteration, trials, trial, result, **info):
        note(
            "result",
            **about(trial),
            validation=result["training_iteration"],
            loss=result["val/loss"],
            step=result["step"],
        )

    def on_checkpoint(self, iteration, trials, trial, checkpoint, **info):
        with checkpoint.as_directory() as folder:
            state = torch.load(Path(folder, checkpoint.get_metadata()["file"]))
        note("checkpoint", **about(trial), step=state["progress"]["step"])

    def on_trial_complete(self, iteration, trials, trial, **info):
        note("complete", **about(trial), **info)

    def on_trial_error(self, iteration, trials, trial, **info):
        note("error", **about(trial), error=trial.get_error())

    def on_experiment_end(self, trials, **info):
        note("end", statuses=[trial.status for trial in trials], last=[t.last_result.get("val/loss") for t in trials])


class Broken(tune.Callback):
    def on_trial_result(self, **info):
        raise ConnectionError("the dashboard is down")


class StopsAbove(FIFOScheduler):
    def __init__(self, above):
        super().__init__()
        self.above = above

    def on_trial_result(self, tune_controller, trial, result):
        assert trial in tune_controller.get_trials()
        note("judge", **about(trial), has_checkpoint=trial.has_checkpoint(), seconds=result["time_total_s"])
        return self.STOP if result["val/loss"] > self.above else self.CONTINUE


class Counting(Searcher):
    count = 0

    def suggest(self, trial_id):
        note("suggest", id=trial_id)
        self.count += 1
        return {"model.free.offset": float(self.count)}

    def on_trial_result(self, trial_id, result):
        note("observe", id=trial_id)

    def on_trial_complete(self, trial_id, result=None, error=False):
        note("learn", id=trial_id)
