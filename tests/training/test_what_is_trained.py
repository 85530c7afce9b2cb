"""The optimizer, the modes and the metrics are those that the file and the code ask for."""

from pathlib import Path

import pytest
import torch
from own_code import experiment
from support import assert_same_training, history, last_state, run, series, sweep, trials

import orchestration
from orchestration import InputError

TWO_OPTIMIZERS = """
    class Own(Classifier):
        def parameters(self, model):
            return {"first": model[0].parameters(), "last": model[2].parameters()}

        def step(self, model, update):
            update(self.loss, "first")
            update(self.loss, "last")
"""


@pytest.mark.parametrize("schedule", [{"name": "OneCycleLR"}, {"name": "CyclicLR", "base_lr": 0.1}])
def test_a_group_keeps_its_own_rate_under_a_schedule_with_rates(schedule):
    optimizer = {"name": "SGD", "lr": 0.3, "groups": [{"match": "0", "lr": 0.0}]}
    trained = last_state(run(experiment(optimizer=optimizer, lr_scheduler=schedule | {"max_lr": 0.4})))["model"]
    untrained = last_state(run(experiment(optimizer={"name": "SGD", "lr": 0.0})))["model"]
    assert [trained[name].equal(untrained[name]) for name in ("0.weight", "2.weight")] == [True, False]
    with pytest.raises(InputError, match="above a group's own rate"):
        run(experiment(optimizer=optimizer, lr_scheduler={"name": "CosineAnnealingLR", "eta_min": 0.01}))


def test_a_named_optimizer_has_the_keys_that_it_does_not_set():
    base = {"name": "SGD", "lr": 0.2, "momentum": 0.8, "groups": [{"match": "0.bias", "lr": 0.01}]}
    plain = run(experiment(TWO_OPTIMIZERS, optimizer=base))
    assert_same_training(run("own.yaml", {"optimizers.last.lr": 0.2}), plain)
    swept = sweep("own.yaml", {"optimizers.last.momentum": 0.8, "optimizer.lr": 0.2, "search.space.seed": [0]})
    assert_same_training(swept, plain)
    other = last_state(run("own.yaml", {"optimizers.last": "Adam"}))["optimizers"]["last"]["param_groups"][0]
    assert (other["lr"], "momentum" in other) == (0.2, False)


def test_a_searched_section_keeps_the_files_other_keys():
    plain = run(experiment(optimizer={"name": "SGD", "lr": 0.2, "momentum": 0.8}))
    space = {"optimizer": [{"lr": 0.2}, "Adam"], "trainer": [{"epochs": 2}]}
    swept = sweep("own.yaml", {"search": {"space": space, "fuse": False}})
    assert history(swept, 0) == history(plain, 0)
    assert history(swept, 1) == history(run("own.yaml", {"optimizer": {"name": "Adam", "lr": 0.2}}), 0)


def test_metrics_of_logits_do_not_depend_on_the_batch_size():
    code = """
        import torchmetrics as tm

        class Own(Classifier):
            def evaluate(self, model, batch):
                return o.Output(self.loss(model, batch), batch[0][:, 0], batch[1])

            def metrics(self, data):
                mixed = tm.MetricCollection({"ap": tm.AveragePrecision("binary"), "mse": tm.MeanSquaredError()})
                return {"accuracy": tm.Accuracy("binary"), "auroc": tm.AUROC("binary"), "": mixed}
    """
    file = experiment(code, data={"val": 0.8})
    one, whole = (run(file, {"trainer.val_batch_size": size}).best.metrics for size in (1, 64))
    assert {"val/ap", "val/mse"} <= set(one)
    assert one == pytest.approx(whole, abs=1e-6)


@pytest.mark.parametrize(("then", "is_on"), [("", 1.0), (".eval()", 0.0), (".requires_grad_(False)", 0.0)])
def test_a_downloaded_part_trains_with_dropout_unless_it_is_set_aside(then, is_on):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 4, "n_embd": 4, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0}
    transformers.GPT2Model(transformers.GPT2Config(**sizes)).save_pretrained("tiny")
    code = f"""
        import transformers

        class Own(Classifier):
            def model(self, settings, data):
                return nn.ModuleList([transformers.GPT2Model.from_pretrained("tiny"){then}, nn.Linear(4, 2)])

            def loss(self, model, batch):
                logits = model[1](model[0]((batch[0] > 0).long()).last_hidden_state[:, -1])
                on = float(model[0].drop.training)
                return o.Output(nn.functional.cross_entropy(logits, batch[1]), log=dict(on=on))
    """
    assert set(series(run(experiment(code)), "train/on").values()) == {is_on}


def test_an_optimizer_with_modes_is_validated_and_saved_in_eval_mode_and_resumes_exactly():
    code = """
        class Shrinking(torch.optim.SGD):
            is_training = False

            def train(self, factor=1 / 0.3):
                for parameter in self.param_groups[0]["params"] if hasattr(self, "began") else ():
                    parameter.data *= factor
                self.began, self.is_training = True, factor > 1

            def eval(self):
                self.train(0.3)

            def step(self):
                assert self.is_training
                super().step()

        class Own(Classifier): pass
    """
    modal = run(experiment(code, optimizer={"name": "own.py:Shrinking", "lr": 0.5}))
    plain = run("own.yaml", {"optimizer.name": "SGD"})
    assert series(modal, "train/loss") == series(plain, "train/loss")
    torch.testing.assert_close(last_state(modal)["model"]["0.weight"], 0.3 * last_state(plain)["model"]["0.weight"])
    assert orchestration.evaluate(modal.folder).metrics["val/loss"] == modal.best.metrics["val/loss"]
    continued = run("own.yaml", {"trainer.resume_from": run("own.yaml", {"trainer.epochs": 1}).folder})
    assert last_state(continued)["model"]["0.weight"].equal(last_state(modal)["model"]["0.weight"])


def test_sys_exit_fails_one_trial_and_before_training_is_an_error():
    code = """
        class Own(Classifier):
            def model(self, settings, data):
                return sys.exit() if torch.initial_seed() == 1 else super().model(settings, data)
    """
    result = sweep(experiment(code, search={"space": {"seed": [0, 1, 2]}}))
    assert [trial["state"] for trial in trials(result)] == ["finished", "failed", "finished"]
    Path("own.py").write_text("raise SystemExit(0)")
    with pytest.raises(InputError, match="exited before any training"):
        run("own.yaml")
