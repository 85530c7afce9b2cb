"""What `orchestration.ray_internals` expects of the installed Ray. After an upgrade of Ray, run this file first."""

import inspect
import re

import pytest
from pyarrow import fs
from ray._private import auto_init_hook, ray_constants, services, utils
from ray.train.torch import TorchTrainer
from ray.train.v2._internal.execution.train_fn_utils import TrainFnUtils
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import SearchAlgorithm
from support import REPOSITORY

from orchestration.ray_internals import core, reporting, train
from orchestration.ray_internals.tune import Controller, LogFolders, TrialCheckpoint, TuneTrial

OVERRIDES = {
    Controller: [
        "add_trial",
        "stop_trial",
        "_set_trial_status",
        "_schedule_trial_actor",
        "_schedule_trial_train",
        "_schedule_trial_save",
        "_schedule_trial_pause",
        "_mark_trial_to_checkpoint",
        "_create_checkpoint_manager",
    ],
    TuneTrial: ["set_config", "handle_error", "should_recover"],
    train.QuietScaling: ["after_controller_start", "_maybe_send_resource_request"],
}


def test_no_other_module_uses_a_private_name_of_ray_or_a_mock():
    private = re.compile(r"\bray(\.\w+)*\.(_[a-z]|experimental|core\b)|from ray\S* import .*\b_[A-Za-z]|unittest")
    sources = [path for name in ("orchestration", "trainables") for path in (REPOSITORY / name).rglob("*.py")]
    assert {path.parent.name for path in sources if private.search(path.read_text())} == {"ray_internals"}


@pytest.mark.parametrize(("kind", "method"), [(kind, method) for kind in OVERRIDES for method in OVERRIDES[kind]])
def test_each_override_replaces_a_method_with_the_same_parameters(kind, method):
    ours, rays = (inspect.signature(getattr(owner, method)).parameters for owner in (kind, kind.__base__))
    assert method in vars(kind)
    assert list(ours) == list(rays)


def test_train_still_has_the_parts_that_we_leave_out():
    assert all(name in inspect.getsource(TorchTrainer._create_default_callbacks) for name in train.UNWANTED_CALLBACKS)
    assert "scaling_policy=" in inspect.getsource(TorchTrainer.fit)
    assert "_initialize_and_run_controller(" in inspect.getsource(TorchTrainer.fit)


def test_our_reporter_answers_every_call_that_train_passes_on():
    passed_on = TrainFnUtils.__abstractmethods__ - {"get_all_reported_checkpoints", "is_distributed"}
    assert passed_on <= set(vars(reporting._Reporter))


def test_the_switches_of_rays_core_are_still_read():
    assert "ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    assert "get_dashboard_dependency_error" in inspect.getsource(services)
    with core.on_loopback_only(), core.without_dashboard_agent():
        assert ray_constants.ENABLE_RAY_CLUSTER is False
        assert isinstance(utils.get_dashboard_dependency_error(), ImportError)
    calls = []
    with core.auto_init_with(lambda: calls.append("connect")):
        auto_init_hook.wrap_auto_init(calls.append)("work")
    assert calls == ["connect", "work"]
    assert core.cpus_in_container() >= 1


def test_the_controller_carries_out_a_schedulers_decisions_without_ray():
    class Obedient(FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return result["decision"]

    class Deaf:
        def __getattr__(self, name):
            return lambda **arguments: None

    controller, trial = (
        Controller(SearchAlgorithm(), Obedient(), Deaf()),
        TuneTrial(7, "id", LogFolders("tune", "name")),
    )
    controller.admit(trial)

    def status_after(decision, is_at_rung=True):
        checkpoint = TrialCheckpoint(7, fs.LocalFileSystem(), "folder", "file")
        controller.report(trial, {"decision": decision, "training_iteration": 1}, checkpoint, is_at_rung)
        return trial.status

    assert (status_after("STOP", is_at_rung=False), status_after("PAUSE")) == ("RUNNING", "PAUSED")
    controller.resume_chosen()
    assert (trial.status, trial.checkpoint.get_metadata()) == ("RUNNING", {"file": "file"})
    assert (status_after("STOP"), controller.take_changed(), controller.get_live_trials()) == (
        "TERMINATED",
        [trial],
        set(),
    )
