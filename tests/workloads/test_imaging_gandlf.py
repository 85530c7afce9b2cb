"""`orchestrate init --from-gandlf`."""

from pathlib import Path

import pytest
from scans import segmentation_set, value_set
from support import command, run, series

from orchestration import InputError
from orchestration.cli.examples import convert_gandlf
from orchestration.config import gandlf, keys, yaml_text
from orchestration.config.document import read_document

SEGMENTATION = """
version: {minimum: 0.1.0, maximum: 0.1.5}
model:
  {dimension: 3, base_filters: 4, architecture: resunet, norm_type: instance, final_layer: softmax,
   class_list: [0, 1||2], amp: False, onnx_export: no}
metrics: [dice, hausdorff95, {precision: {average: macro}}]
patch_size: [8, 8, 8]
patch_sampler: {type: label, biased_sampling: True, enable_padding: True}
inference_mechanism: {patch_overlap: 2, grid_aggregator_overlap: average}
weighted_loss: yes
num_epochs: 3
patience: 5
batch_size: 2
clip_grad: 0.5
learning_rate: 1e-2
scheduler: {type: triangle, min_lr: 0.1, max_lr: 1, step_size: 2}
loss_function: dcce
optimizer: {type: adamw, weight_decay: 0.001}
nested_training: {testing: -3, validation: -2}
data_preprocessing:
  normalize_nonZero:
  clip: {min: 10, max: 200}
  resample: {resolution: [1, 1, 1]}
data_augmentation:
  default_probability: 0.25
  flip: {axis: [0, 1]}
  noise: {probability: 0.1, std: [0, 1]}
  motion:
q_samples_per_volume: 2
"""


def test_a_segmentation_config_carries_over_and_lists_the_rest():
    Path("config.yaml").write_text(SEGMENTATION)
    printed = command("init", "--from-gandlf", "config.yaml").stdout
    listed = {line.strip().partition(":")[0] for line in printed.splitlines() if line.startswith("  ")}
    assert listed == {
        *("version.minimum", "version.maximum", "model.dimension", "model.final_layer", "model.onnx_export"),
        *("metrics.precision.average", "patch_sampler.enable_padding"),
        *("data_augmentation.noise.std", "data_augmentation.motion"),
    }
    values = read_document("experiment.yaml").values
    assert values["data"] == {
        **{"train": "train.csv", "task": "segmentation", "val": {"fold": 0, "of": 2}, "test": {"fold": 0, "of": 3}},
        **{"patch_size": [8, 8, 8], "patches_per_image": 2, "patch_sampler": "label", "classes": [0, "1||2"]},
        **{"normalise": "zscore_nonzero", "clip": [10, 200], "spacing": [1, 1, 1]},
        **{"augment": {"flip": {"prob": 0.25, "axes": [0, 1]}, "noise": {"prob": 0.1}}},
        **{"weighted_loss": True, "balanced_sampling": True},
    }
    assert values["model"] == {
        **{"network": "resunet", "filters": 4, "norm": "instance", "loss": "dice_ce"},
        **{"overlap": 0.25, "blend": "constant", "hausdorff": True},
    }
    assert values["optimizer"] == {"name": "AdamW", "lr": 0.01, "weight_decay": 0.001}
    assert values["trainer"] == {"epochs": 3, "batch_size": 2, "patience": 6, "clip_norm": 0.5}

    segmentation_set()
    result = run("experiment.yaml", {"mlflow.enabled": False})
    assert list(series(result, "train/lr").values()) == pytest.approx([0.01, 0.0055, 0.001])
    assert "test/dice/1_2" in result.best.metrics
    assert "already here" in command("init", "--from-gandlf", "config.yaml", status=2).stderr


@pytest.mark.parametrize(("layer", "loss", "metric"), [("logits", "cel", "accuracy"), ("None", "{mse: {}}", "rmse")])
def test_the_last_layer_tells_classification_from_regression(layer, loss, metric):
    Path("config.yaml").write_text(
        f"model: {{architecture: efficientnetB0, base_filters: 4, final_layer: {layer}, class_list: [0, 1]}}\n"
        f"loss_function: {loss}\npatch_size: [8, 8, 1]\nnum_epochs: 1\nbatch_size: 40\nscheduler: plateau\n"
        "nested_training: {testing: 1, validation: 2}\n"
    )
    assert any(
        line.startswith("model.architecture: there is no 'efficientnetb0'")
        for line in convert_gandlf(Path("config.yaml"))
    )
    value_set([0, 1] * 4)
    result = run("experiment.yaml", {"mlflow.enabled": False})
    assert series(result, f"val/{metric}", replicate=1)


PICTURES = """
model: {architecture: vgg11, base_filters: 8, batch_norm: False, final_layer: None, amp: on,
        class_list: '[*range(0,2,1)]'}
metrics: [f1, hausdorff]
patch_size: 12
loss_function: cel
opt: sgd
scheduler: {type: triangle, step_size: 0.0002}
nested_training: {testing: 1, validation: 1, stratified: False}
data_preprocessing: [normalize_div_by_255, normalize, {clip: {max: 9}}, {clamp: {max: 5}}, {resize: [12, 12]}]
data_augmentation: [flip, swap]
"""


def leaves(values, prefix=""):
    for name, value in values.items():
        yield from leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


@pytest.mark.parametrize("text", [SEGMENTATION, PICTURES], ids=["segmentation", "pictures"])
def test_every_setting_changes_the_experiment_or_is_named(text):
    values = yaml_text.parse(text, "config.yaml")[0]
    for section in ("data_preprocessing", "data_augmentation", "metrics"):
        if isinstance(entries := values[section], list):
            pairs = (entry.items() if isinstance(entry, dict) else [(entry, None)] for entry in entries)
            values[section] = {name: arguments for pair in pairs for name, arguments in pair}
    settings, lines = gandlf.convert(values)
    assert settings == gandlf.convert(yaml_text.parse(text, "config.yaml")[0])[0]
    named = {line.partition(":")[0] for line in lines}
    for key, value in leaves(values):
        if isinstance(value, bool) or value in ("yes", "on"):
            other = not value
        else:
            other = value + 2 if isinstance(value, int | float) else [7, 7, 7] if isinstance(value, list) else "other"
        changed, changed_lines = gandlf.convert(keys.with_values(values, {key: other}))
        is_named_if_changed = any(line.startswith(f"{key}:") for line in changed_lines)
        assert key in named or changed != settings or (value is None and is_named_if_changed), key


def test_a_vgg_trains_on_pictures_divided_by_255():
    Path("config.yaml").write_text(PICTURES)
    named = {line.partition(":")[0] for line in convert_gandlf(Path("config.yaml"))}
    assert named == {
        *("model.base_filters", "model.final_layer", "model.amp", "metrics.f1", "metrics.hausdorff"),
        *("scheduler.step_size", "nested_training.validation", "nested_training.stratified"),
        *("data_preprocessing.normalize", "data_preprocessing.clamp.max", "data_augmentation.swap"),
    }
    values = read_document("experiment.yaml").values
    assert values["model"] == {
        "network": "vgg11",
        "filters": 64,
        "dropout": 0.5,
        "norm": "none",
        "loss": "cross_entropy",
    }
    assert values["data"]["normalise"] == {"mean": 0, "std": 255} and values["data"]["classes"] == [0, 1]
    assert values["optimizer"]["name"] == "SGD" and values["lr_scheduler"] == {"name": "triangle"}
    value_set([0, 1] * 4)
    small = {"model.filters": 2, "trainer.steps": 2, "trainer.precision": "fp32", "mlflow.enabled": False}
    assert series(run("experiment.yaml", small), "val/accuracy")


def test_differential_privacy_is_refused_by_name():
    with pytest.raises(InputError, match="differential_privacy isn't supported"):
        gandlf.convert({"model": {}, "differential_privacy": {"epsilon": 1}})


@pytest.mark.parametrize("text", ["", "trainable: tabular\nmodel: {}", "model: {}\npatience: long"])
def test_another_kind_of_file_is_refused_and_nothing_is_written(text):
    Path("config.yaml").write_text(text)
    with pytest.raises(InputError, match=r"config\.yaml: .*should be"):
        convert_gandlf(Path("config.yaml"))
    assert not Path("experiment.yaml").exists()
