"""Commands that start a Ray of their own."""

import ipaddress
import json
import os
import signal
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import grpc
import psutil
import pytest
import torch
from support import (
    as_arguments,
    assert_same_training,
    command,
    history,
    is_alive,
    journal,
    last_state,
    result_of,
    run,
    series,
    start,
    sweep,
    trials,
    wait_until,
)
from tracking import assert_mirrored, runs_of

from orchestration import Result

NOISY = {"data.augment": True, "model.dropout": 0.3, "model.batch_norm": True}
SIX_TRIALS = {"search": {"space": {"optimizer.lr": [0.01, 0.1], "seed": [0, 1, 2]}, "fuse": False}}
TWO_WORKERS = {"resources": {"workers": 2, "cpus": 0.5}}

# Notes and refuses any Python process's attempt to reach or look up another host.
WATCHMAN = """
import sys
def watch(event, details):
    if event in ("socket.connect", "socket.getaddrinfo"):
        target = details[1] if event == "socket.connect" else details
        if isinstance(target, tuple) and target[0] not in ("127.0.0.1", "localhost", "::1", None, ""):
            open({log!r}, "a").write(f"{{sys.argv[:1]}} {{target}}\\n")
            raise OSError("refused by the test")
open({log!r}, "a").close()
sys.addaudithook(watch)
"""


def is_training():
    return any("validation" in event for event in journal())


def test_a_sweep_on_warm_workers_equals_one_in_process_and_stays_private(toy, tmp_path):
    overrides = NOISY | SIX_TRIALS | {"model.pause": 0.01, "data.test_rows": 9}
    expected = sweep(toy, overrides | {"storage": "local"})
    (tmp_path / "watch").mkdir()
    (tmp_path / "watch/sitecustomize.py").write_text(WATCHMAN.format(log=str(tmp_path / "contacts")))
    bare = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "MLFLOW_"))}
    environment = bare | {"HOME": str(tmp_path), "PYTHONPATH": str(tmp_path / "watch"), "TOY_GREETING": "[b]$HOME"}
    arguments = as_arguments(overrides | {"mlflow.enabled": True, "environment.env": ["TOY_GREETING"]})

    with start("sweep", toy, *arguments, "--json", env=environment, stderr=subprocess.PIPE) as sweeping:
        wait_until(is_training)
        family = psutil.Process(sweeping.pid).children(recursive=True)
        sockets = {
            (process.name(), connection.laddr)
            for process in filter(is_alive, family)
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        }
        gcs = next(address for name, address in sockets if name == "gcs_server")
        with grpc.insecure_channel(f"127.0.0.1:{gcs.port}") as channel, pytest.raises(grpc.RpcError) as refusal:
            channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")(b"", timeout=10)
        summary, log = sweeping.communicate()

    result = Result.model_validate_json(summary)
    assert history(result) == history(expected)
    assert_mirrored(result)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    exposed = [(name, a) for name, a in sockets if not ipaddress.ip_address(a.ip.removeprefix("::ffff:")).is_loopback]
    assert exposed == []
    assert (tmp_path / "contacts").read_text() == ""
    assert list(filter(is_alive, family)) == []
    assert log.count("[b]$HOME from rank 0") == 6
    assert not any(chatter in log for chatter in ("INFO", "WARNING", "pid=", "\x1b"))


@pytest.mark.slow
def test_several_workers_match_one_and_count_each_row_once(toy):
    """The last batch has one row and one validation set has one, so some ranks get none."""
    overrides = {
        "trainable": "project/routed.py:Routed",
        "data": {"rows": 41, "augment": True},
        "trainer.val_batch_size": 8,
        "search.space": {"data.val_rows": [101, 1], "trainer.micro_batches": [1, 2]},
    }
    three = result_of("sweep", toy, *as_arguments(overrides | {"resources": {"workers": 3, "cpus": 0.5}}))
    torch.testing.assert_close(history(three), history(sweep(toy, overrides, fresh=True)), rtol=1e-5, atol=1e-5)
    assert set(series(three, "val/counts/4").values()) == {101}
    assert {trial["workers"] for trial in trials(three)} == {3}
    assert set(last_state(three)["model"]["idle"].tolist()) == {1}
    assert 1 not in last_state(three)["model"]["rare"]


@pytest.mark.slow
def test_two_workers_from_python_match_one_on_several_files_and_on_two_optimizers(toy, sequences):
    assert_same_training(run(sequences, TWO_WORKERS, local=False), run(sequences, fresh=True), 1e-5)
    gan = {"trainable": "project/toy.py:Gan"}
    assert_same_training(run(toy, gan | TWO_WORKERS, local=False), run(toy, gan, fresh=True), 1e-5)
    for name in ("Thawing", "Freezing"):
        changing = {"trainable": f"project/habits.py:{name}"}
        assert_same_training(run(toy, changing | TWO_WORKERS, local=False), run(toy, changing, fresh=True), 1e-5)
    assert "RAY_AUTH_TOKEN" not in os.environ
    assert list(filter(is_alive, psutil.Process().children())) == []


@pytest.mark.slow
def test_two_workers_share_batch_norm_under_checkpointing_and_with_a_parameter_that_one_uses(toy):
    overrides = {"trainable": "project/routed.py:RoutedWithNorm", "optimizer.name": "SGD", "trainer.epochs": 1}
    two = run(toy, overrides | TWO_WORKERS | {"resources.retries": 0}, local=False)
    assert_same_training(two, run(toy, overrides, fresh=True), 1e-4)


@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_the_result_is_bit_for_bit_the_same(toy, strike):
    arguments = as_arguments(NOISY | TWO_WORKERS | {"checkpoint.every": "7 steps", "trainer.loader_workers": 1})
    unbroken = result_of("run", toy, *arguments, "storage=unbroken")
    strike(33, "SIGKILL", rank=1)
    assert_same_training(result_of("run", toy, *arguments), unbroken)
    first, second = (event.get("step", 0) for event in journal() if "started" in event)
    assert (first, second > 0) == (0, True)


@pytest.mark.slow
def test_a_worker_that_keeps_dying_fails_its_trial_once_retries_run_out(toy, strike):
    strike(3, "always-SIGKILL")
    result = result_of("run", toy, "resources.retries=1", "mlflow.enabled=true", status=1)
    assert "lost 2 times" in result.error
    assert runs_of(result)[1].info.status == "FAILED"


@pytest.mark.slow
def test_trials_that_each_need_every_core_take_turns_and_an_error_fails_only_its_own(toy):
    space = {"model.fail_at": [25, 96, 97, 98], "optimizer.lr": [1e-2, 1e-6]}
    overrides = {
        "resources": {"workers": 2, "cpus": os.cpu_count() / 2, "gpus": 0},
        "search": {"space": space, "scheduler": "asha"},
    }
    done = command("sweep", toy, *as_arguments(overrides), "--json")

    assert json.loads(done.stdout)["trials"] == {"finished": 3, "pruned": 4, "failed": 1}
    assert done.stderr.count("Traceback") == 1
    assert 'raise ValueError("the user\'s own mistake")' in done.stderr


@pytest.mark.slow
def test_stops_and_kills_of_the_driver_lose_nothing_and_leave_nothing(toy):
    overrides = NOISY | SIX_TRIALS | {"model.pause": 0.02}
    expected = sweep(toy, overrides | {"storage": "local"})
    arguments = ["sweep", toy, *as_arguments(overrides | {"mlflow.enabled": True})]
    for number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9), (signal.SIGTERM, 143)]:
        known = len(journal())
        with start(*arguments, start_new_session=True) as sweeping:
            wait_until(lambda: any("validation" in event for event in journal()[known:]))  # noqa: B023
            family = psutil.Process(sweeping.pid).children(recursive=True)
            (os.killpg if number == signal.SIGINT else os.kill)(sweeping.pid, number)
            assert sweeping.wait() == status
        wait_until(lambda: not any(map(is_alive, family)))  # noqa: B023
    result = result_of(*arguments)
    assert history(result) == history(expected)
    assert_mirrored(result)


@pytest.mark.slow
def test_an_impossible_request_fails_with_the_arithmetic(toy):
    error = command("run", toy, "resources.workers=3", "resources.cpus=1000", "resources.gpus=0", status=2).stderr
    assert "3 workers x (1000 CPU, 0 GPU), or 3000 CPU" in error
    assert "holds 0" in error


@pytest.mark.slow
def test_extra_packages_reach_the_driver_and_the_workers(toy):
    with zipfile.ZipFile(toy.parent / "toy_extra-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("toy_extra.py", "WIDTH = 5")
        wheel.writestr("toy_extra-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: toy_extra\nVersion: 1.0\n")
        wheel.writestr(
            "toy_extra-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr("toy_extra-1.0.dist-info/RECORD", "")
    code = toy.with_suffix(".py")
    code.write_text("from toy_extra import WIDTH\n" + code.read_text().replace("width: int = 16", "width: int = WIDTH"))
    toy.write_text(toy.read_text() + "environment: {pip: [toy_extra-1.0-py3-none-any.whl]}")
    # Ray copies the environment, so this one only points to ours.
    venv.create("thin", symlinks=True)
    pointer = next(Path("thin").glob("lib/*/site-packages")) / "ours.pth"
    pointer.write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    python = Path("thin/bin/python").absolute()
    subprocess.run([python, "-m", "orchestration", "run", toy], check=True, timeout=300)
    assert trials(result_of("status", "toy"))[0]["parameter_count"] == 47
    assert subprocess.run([python, "-c", "import toy_extra"], capture_output=True).returncode == 1


@pytest.mark.slow
def test_htru2_within_a_budget(htru2):
    result = result_of("sweep", "htru2", f"data.path={htru2}", "search.budget=8")
    assert result.best.metrics["val/accuracy"] >= 0.977
    assert result.trials.pruned > 0
    assert Path(result.best.checkpoint).exists()
