"""The GPU check without a GPU, which runs tests/gpu on a stand-in; and what asking for a missing GPU does."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import REPOSITORY, as_arguments, command, history, run

HIDDEN = {"CUDA_VISIBLE_DEVICES": ""}


def gpu_check(*arguments):
    program = [sys.executable, REPOSITORY / "benchmarks/gpu_check.py", *arguments]
    return subprocess.run(program, capture_output=True, text=True, env=os.environ | HIDDEN)


@pytest.mark.slow
def test_every_part_runs_on_the_cpu():
    done = gpu_check("--cpu")
    assert done.returncode == 0, done.stderr + done.stdout
    table = Path("gpu-check.md").read_text()
    assert table in done.stdout
    assert [line.split(" | ")[1] for line in table.splitlines()[4:]] == ["passed"] * 7 + ["ran"] * 8


@pytest.mark.slow
def test_a_failed_part_stops_no_other(monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "--no-such-option")
    done = gpu_check("--cpu", "resume", "memory")
    assert done.returncode == 1
    assert [line.split(" | ")[:2] for line in done.stdout.splitlines()[4:6]] == [
        ["| resume", "FAILED"],
        ["| memory", "FAILED"],
    ]


@pytest.mark.slow
def test_without_a_gpu_the_check_says_so():
    done = gpu_check()
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr.startswith("There is no GPU to check: torch")


@pytest.mark.parametrize("flags", [["--local"], []])
@pytest.mark.slow
def test_a_gpu_that_torch_cannot_use_is_an_error_with_its_cause(toy, flags):
    done = command("run", toy, "resources.gpus=1", *flags, status=1, env=os.environ | HIDDEN)
    assert f"The GPU can't be used here: torch {torch.__version__} says \"" in done.stdout + done.stderr
    assert not list(Path("runs").rglob("*.pt"))


@pytest.mark.parametrize(
    "line",
    [
        'torch.backends.cuda.matmul.fp32_precision = "tf32"',
        'torch.backends.fp32_precision = "tf32"',
        "torch.backends.cuda.matmul.allow_tf32 = True",
    ],
)
@pytest.mark.slow
def test_code_that_turns_on_tf32_itself_keeps_it(toy, line):
    checking = """
class Checking(Toy):
    def loss(self, model, batch):
        assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "tf32"
        return super().loss(model, batch)
"""
    toy.with_name("tf32.py").write_text(f"import torch\nfrom toy import Toy\n{line}\n{checking}")
    overrides = {"trainable": "project/tf32.py:Checking", "search": {"space": {"seed": [0, 1]}, "fuse": False}}
    assert "2 finished" in command("sweep", toy, "--local", *as_arguments(overrides)).stdout


def test_precision_is_lowered_only_on_request_and_only_for_the_trial(toy):
    logging = """
class Logging(Toy):
    def loss(self, model, batch):
        switches = {"product": torch.backends.cuda.matmul.allow_tf32, "convolution": torch.backends.cudnn.allow_tf32}
        return super().loss(model, batch)._replace(log=switches | {"benchmark": torch.backends.cudnn.benchmark})
"""
    toy.with_name("switches.py").write_text(f"import torch\nfrom toy import Toy\n{logging}")

    def switches(**trainer):
        points = history(run(toy, {"trainable": "project/switches.py:Logging", "trainer": trainer | {"steps": 1}}), 0)
        return [points[1, f"train/{name}"] for name in ("product", "convolution", "benchmark")]

    assert switches(precision="tf32", deterministic=True) == [1, 1, 0]
    assert switches() == [0, 0, 1]
    assert (torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32) == (False, True)
