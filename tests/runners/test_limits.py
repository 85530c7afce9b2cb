"""Running out of disk or memory, and state that a checkpoint would miss."""

import subprocess
from pathlib import Path

import pytest
from clusters import with_empty
from support import ORCHESTRATE, as_arguments, assert_same_training, command, run, search, starts, sweep, trials

from orchestration.errors import ExperimentError
from orchestration.planning.outline import read_outline
from orchestration.planning.plan import make_plan
from orchestration.planning.resume_check import check_resume


def proof(experiment, overrides):
    return check_resume(make_plan(*read_outline(experiment, overrides, None)))


@pytest.mark.parametrize("flags", [["--local"], []])
@pytest.mark.slow
def test_a_full_disk_is_a_clear_error_and_the_last_good_state_resumes(toy, flags):
    overrides = {"model.width": 1500, "model.dropout": 0.2, "checkpoint.numbered": "7 steps"}
    expected = run(toy, overrides | {"storage": "unbroken"})
    Path("small").mkdir()
    then_copy = ["sh", "-c", '"$@"; status=$?; cp -r small runs; exit $status', "sh"]
    arguments = ["run", toy, *flags, *as_arguments(overrides | {"storage": "small"})]
    done = subprocess.run([*with_empty("small"), *then_copy, *ORCHESTRATE, *arguments], capture_output=True, text=True)

    said = done.stdout + done.stderr
    assert (done.returncode, "Traceback" in said) == (1, False), said
    assert "No space left on device" in said
    assert "the same command then carries on" in said
    assert_same_training(run(toy, overrides), expected)
    assert starts()[-1]["step"] >= 14


def test_out_of_memory_splits_the_batch_where_that_gives_the_same_result(toy, capsys):
    splittable = {"trainable": "project/toy.py:Splittable"}
    result = run(toy, splittable | {"model.free.rows": 3})
    assert capsys.readouterr().out.count("ran out of memory") == 2
    assert_same_training(result, run(toy, splittable | {"model.free.rows": 8}), 1e-5)


@pytest.mark.parametrize(
    ("overrides", "rows", "advice"),
    [
        ({"trainable": "project/toy.py:Cramped"}, 3, "set loss_is_per_sample = True"),
        ({"trainable": "project/toy.py:Splittable", "model.batch_norm": True}, 3, "what batch norm computes"),
        ({"trainable": "project/toy.py:Splittable"}, 0, "One sample at a time doesn't fit"),
    ],
)
@pytest.mark.slow
def test_otherwise_the_trial_fails_alone_and_says_what_to_change(toy, overrides, rows, advice):
    result = sweep(toy, overrides | search({"model.free.rows": [rows, 8, 9]}))
    assert [trial["state"] for trial in trials(result)] == ["failed", "finished", "finished"]
    assert advice in trials(result)[0]["error"]


@pytest.mark.slow
def test_check_proves_exact_resume(toy, sequences):
    noisy = {"data.augment": True, "model.dropout": 0.3, "model.batch_norm": True, "lr_scheduler": "cosine"}
    assert "bit-identical" in command("check", toy, "--resume", *as_arguments(noisy)).stdout
    assert "bit-identical" in proof(sequences, {})
    assert "bit-identical" in proof("digits", {})
    assert "bit-identical" in proof(toy, {"trainable": "project/forgetful.py:Caching"})


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [
        ("Counting", r"(?s)differs by step 8, in the weights.*Not saved: self\.calls\."),
        ("OwnNoise", r"Not saved: model\.0\.noise\."),
        ("Latent", r"didn't show within 4 steps: forgetful\.SEEN\."),
    ],
)
def test_check_names_state_that_is_not_saved(toy, trainable, expected):
    with pytest.raises(ExperimentError, match=expected):
        proof(toy, {"trainable": f"project/forgetful.py:{trainable}"})
