"""What works in a plain PyTorch loop gives the same here."""

import importlib

import mlflow
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from support import assert_same_training, last_state, run, search, series, sweep
from torch.nn.utils import parametrizations, prune

import orchestration
from orchestration.errors import cause_of, describe
from orchestration.training.model.weights import initialise

PLAIN = {"optimizer": {"name": "SGD", "lr": 0.1}, "trainer": {"epochs": 3, "batch_size": 16, "shuffle": False}}


def habit(name):
    return PLAIN | {"trainable": f"project/habits.py:{name}"}


def plain_losses(name):
    trainable = getattr(importlib.import_module("habits"), name)()
    data = trainable.data(trainable.Data())
    torch.manual_seed(0)
    model = trainable.model(trainable.Model(), data)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        model.train()
        for batch in torch.utils.data.DataLoader(data.train, 16):
            optimizer.zero_grad()
            trainable.loss(model, batch).loss.backward()
            optimizer.step()
        yield trainable.loss(model.eval(), data.val.tensors).loss.item()


def predicted(result, *arrays):
    np.savez("new.npz", *arrays)
    orchestration.predict(result.folder, "new.npz", "out.parquet", overwrite=True)
    return pd.read_parquet("out.parquet")


def served(result):
    return mlflow.pyfunc.load_model(orchestration.export(result.folder).path)


@pytest.mark.parametrize("name", ["FrozenNorm", "Adapted", "Transposed"])
@pytest.mark.slow
def test_own_modes_and_tied_views_train_as_in_a_plain_loop_alone_and_in_a_fused_sweep(toy, name):
    result = run(toy, habit(name))
    swept = sweep(toy, habit(name) | search({"optimizer.lr": [0.1, 0.2]}, fuse=2))
    expected = pytest.approx(list(plain_losses(name)), rel=1e-5)

    assert list(series(result, "val/loss").values()) == expected
    assert list(series(swept, "val/loss").values()) == expected
    assert orchestration.evaluate(result.folder).metrics == pytest.approx(result.best.metrics)


@pytest.mark.parametrize(
    "overrides",
    [
        habit("Thawing") | {"model.dropout": 0.3},
        habit("ThawingTasks"),
        habit("Sparse") | {"model.free.sparse": True, "optimizer.momentum": 0.9},
        habit("Thawing") | {"lr_scheduler": "project/habits.py:numpy_schedule"},
    ],
)
@pytest.mark.slow
def test_a_resume_keeps_what_a_step_has_thawed_sparse_momentum_and_numpys_rates(toy, strike, overrides):
    unbroken = run(toy, overrides | {"storage": "unbroken"})
    strike(14, "SIGINT")
    with pytest.raises(KeyboardInterrupt):
        run(toy, overrides)
    assert_same_training(run(toy, overrides), unbroken)


def test_what_a_step_thaws_is_trained_and_belongs_to_one_trial(toy):
    swept = sweep(toy, habit("ThawingVectors") | search({"optimizer.lr": [0.5, 0.1]}))
    assert series(swept, "val/loss", trial=1) == series(run(toy, habit("ThawingVectors")), "val/loss")
    frozen, thawed = (last_state(run(toy, habit("ThawingTasks") | {"trainer.steps": n}))["model"] for n in (3, 4))
    assert not frozen["weight"].equal(thawed["weight"])


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, lambda layer: prune.identity(layer, "weight")])
def test_an_initialisation_reaches_computed_weights(wrap):
    initialise(layer := wrap(torch.nn.Linear(4, 4)), "orthogonal")
    outputs = layer(torch.eye(4))
    torch.testing.assert_close(outputs @ outputs.T, torch.eye(4))


def test_sparse_gradients_are_clipped_as_dense_ones_are(toy):
    clipped = habit("Sparse") | {"trainer.clip_norm": 0.02, "trainer.clip_value": 0.01}
    sparse, dense = (last_state(run(toy, clipped | {"model.free.sparse": own}))["model"] for own in (True, False))
    torch.testing.assert_close(sparse, dense)


def test_an_error_of_several_lines_is_summed_up_by_its_first():
    with pytest.raises(ValueError, match="cause") as raised:
        raise ValueError("the cause\n\nand details") from KeyError()
    assert cause_of(describe(raised.value)) == "ValueError: the cause"


def test_new_arrays_are_not_collated_again(toy):
    result = run(toy, habit("Scaling"))
    inputs, labels = importlib.import_module("toy").points(101, 1)
    np.savez("val.npz", inputs / 4, labels, np.arange(101))
    scores = orchestration.evaluate(result.folder, data="val.npz").metrics
    assert scores["data/loss"] == pytest.approx(result.best.metrics["val/loss"])


def test_an_input_is_not_taken_for_a_label_because_the_class_hides_it(toy):
    large = 1000 * np.random.default_rng(0).normal(size=(2, 20, 3))
    result = run(toy, habit("TwoInputs"))
    without_labels = predicted(result, *large).is_large
    assert without_labels.any()
    assert without_labels.equals(predicted(result, *large, np.zeros(20, int)).is_large)


def test_a_model_that_samples_can_be_exported(toy):
    assert len(served(run(toy, habit("Sampling"))).predict(np.zeros((3, 6), np.float32))) == 3


@pytest.mark.slow
def test_padded_and_packed_sequences_may_have_any_length(toy):
    tokens = np.arange(33).reshape(3, 11) % 9
    result = run(toy, habit("Padded"))
    expected = np.stack(predicted(result, tokens).prediction)
    session = onnxruntime.InferenceSession(orchestration.export(result.folder, format="onnx").path)

    assert expected.shape == (3, 11)
    assert session.run(None, {"input_0": tokens})[0].tolist() == expected.tolist()
    assert served(result).predict(tokens).prediction.tolist() == expected.tolist()

    result = run(toy, habit("Packed"))
    short = predicted(result, tokens[:, :4], np.array([4, 3, 2])).prediction
    padded = served(result).predict({"input_0": tokens, "input_1": np.array([4, 3, 2])}).prediction
    assert padded.tolist() == pytest.approx(short.tolist())
