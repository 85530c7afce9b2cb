"""`orchestrate init train.py`."""

import pytest
from own_loops import column
from support import command, sweep

import orchestration
from orchestration.cli.examples import write_starter
from orchestration.config.document import read_document

pytestmark = pytest.mark.usefixtures("existing")


@pytest.mark.parametrize(("script", "rate"), [("with_argparse", "params.lr"), ("with_hydra", "params.optimizer.lr")])
def test_the_file_for_a_script_sweeps_as_it_is(script, rate):
    assert f"{script}.yaml" in command("init", f"{script}.py").stdout
    result = sweep(f"{script}.yaml", {"search.trials": 2, "search.scheduler": "none", "mlflow.enabled": False})
    assert (column(result, "state"), list(result.best.params)) == (["finished"] * 2, [rate])


def test_the_file_for_a_function_has_the_keys_that_it_reads():
    values = read_document(write_starter("for_ray.py:for_train")).values
    assert (values["trainable"], values["params"]) == ("for_ray.py:for_train", {"lr": 0.001, "epochs": None})


@pytest.mark.parametrize(("given", "message"), [("absent.py", "No such file"), ("functions.py:save", "'saves'")])
def test_mistakes_are_named(given, message):
    with pytest.raises(orchestration.InputError, match=message):
        write_starter(given)
