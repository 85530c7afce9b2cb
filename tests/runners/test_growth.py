"""Memory doesn't grow with the number of trials."""

import pytest
from support import assert_same_training, run, sweep

from orchestration.runners.trainable import cohort_builder
from orchestration.training.checkpointing import checkpoints

IN_A_CYCLE = """
from toy import Steered

class InACycle(Steered):
    def model(self, settings, data):
        model = super().model(settings, data)
        model.forward_again = model.forward
        return model
"""


@pytest.mark.parametrize("changes", [{"model.width": 2**19}, {"model.fail_at": 0}], ids=["large", "failing"])
@pytest.mark.slow
def test_a_model_in_a_reference_cycle_is_freed_before_the_next_trial(toy, models_alive, changes):
    toy.with_name("cyclic.py").write_text(IN_A_CYCLE)
    overrides = {"trainable": "project/cyclic.py:InACycle", "trainer.steps": 1, "data.val_rows": 1}
    sweep(toy, overrides | changes | {"search": {"space": {"seed": [0, 1, 2]}, "fuse": False}})
    assert models_alive == [0, 0, 0]


def test_a_large_checkpoint_is_written_without_a_copy_and_resumes(toy, strike, monkeypatch):
    unbroken = run(toy, {"storage": "unbroken"})
    encode, encoded = checkpoints.encode, []
    monkeypatch.setattr(checkpoints, "encode", lambda state: encoded.extend(state) or encode(state))
    monkeypatch.setattr("orchestration.runners.trainable.checkpoint_writer._MOST_BYTES_IN_A_COPY", 0)
    strike(30, "interrupt")
    with pytest.raises(KeyboardInterrupt):
        run(toy)
    assert_same_training(run(toy), unbroken)
    assert "model" not in encoded


def test_a_large_model_is_not_copied_to_time_its_fusion(toy, monkeypatch, capsys):
    monkeypatch.setattr(cohort_builder, "_MOST_PARAMETERS_TO_TRY_FUSING", 100)
    monkeypatch.setattr(cohort_builder, "Probe", None)
    assert sweep(toy, {"trainable": "project/toy.py:Toy", "search.space.seed": [0, 1, 2]}).trials.finished == 3
    assert "a model with 146 parameters is too large" in capsys.readouterr().out
