"""`extends`, `${...}`, `search.variants` and `step`."""

import codecs
from pathlib import Path

import pytest
from own_loops import column, experiment
from support import assert_same_training, history, run, sweep

import orchestration
from orchestration.planning.outline import read_outline

FUNCTION = "trainable: functions.py:takes_keywords\nobjective: {metric: loss}\nmlflow: {enabled: false}\n"


def write(**texts):
    for name, text in texts.items():
        Path(f"{name}.yaml").write_text(text)


def params_of(file, overrides=()):
    return read_outline(file, overrides, False)[1].params


def test_later_files_win_and_sections_merge():
    write(
        a=f"{FUNCTION}params: {{x: 1, y: 1, z: 1, list: [1, 2]}}",
        b="params: {y: 2, z: 2}",
        top="extends: [a.yaml, b.yaml]\nparams: {z: 3, list: [3]}",
    )
    assert params_of("top.yaml") == {"x": 1, "y": 2, "z": 3, "list": [3]}


def test_a_path_is_relative_to_the_file_that_has_it(toy):
    write(longer="extends: project/toy.yaml\ntrainer: {epochs: 2}")
    assert_same_training(run("longer.yaml"), run(toy, {"trainer.epochs": 2, "storage": "plain"}))


def test_a_base_saved_on_windows_reads_the_same():
    write(top="extends: a.yaml")
    Path("a.yaml").write_bytes(codecs.BOM_UTF8 + f"{FUNCTION}params: {{x: é}}\n".replace("\n", "\r\n").encode())
    assert params_of("top.yaml") == {"x": "é"}


def test_references_keep_types_follow_overrides_and_can_be_escaped():
    write(a=FUNCTION + "params:\n  x: 3\n  same: ${params.x}\n  text: x-${params.same}-${seed}\n  plain: $${params.x}")
    assert params_of("a.yaml", ["params.x=4"]) == {"x": 4, "same": 4, "text": "x-4-0", "plain": "${params.x}"}


def test_a_reference_follows_each_trial(existing):
    write(a=FUNCTION + "params:\n  x: 0\n  offset: ${params.x}\nsearch: {space: {params.x: [2, 5]}}")
    assert column(sweep("a.yaml"), "loss") == [2, 14]


def test_each_variant_equals_a_run_with_its_settings(toy):
    variants = {"base": {}, "dropout": {"model.dropout": 0.5}, "sgd": {"optimizer": {"name": "SGD", "lr": 0.1}}}
    result = sweep(toy, {"search": {"variants": variants, "scheduler": "none", "fuse": False}})
    assert column(result, "variant") == list(variants)
    for trial, settings in enumerate(variants.values()):
        assert history(result, trial) == history(run(toy, settings), 0)


@pytest.mark.parametrize("search", [{}, {"algorithm": "random", "trials": 4}, {"algorithm": "tpe", "trials": 12}])
def test_a_range_with_a_step_gives_only_its_values(existing, search):
    space = {"x": {"uniform": [0.1, 0.45], "step": 0.1}, "offset": {"int": [16, 64], "step": 16}}
    settings = experiment("functions.py:takes_keywords", space)
    result = sweep(settings | {"search": settings["search"] | search})
    points = set(zip(column(result, "params.x"), column(result, "params.offset"), strict=True))
    assert points <= {(x, offset) for x in (0.1, 0.2, 0.3, 0.4) for offset in (16, 32, 48, 64)}
    assert len(points) == search.get("trials", 16)


@pytest.mark.parametrize(
    ("top", "base", "message"),
    [
        ("extends: base.yaml", "extends: top.yaml", "base.yaml, line 1: .*top.yaml -> base.yaml -> top.yaml"),
        ("seed: 1\nextends: bas.yaml", "", "top.yaml, line 2: extends: bas.yaml: no such"),
        ("extends: base.yaml", "trainable: digits\ntrainer:\n  epocs: 1", "base.yaml, line 3: trainer.epocs"),
        ("extends: base.yaml\nseed: many", "trainable: digits\nseed: 1", "top.yaml, line 2: seed"),
        ("trainable: digits\nname: ${nam}", "", "top.yaml, line 2: name.*refers to nam"),
        ("trainable: digits\ntags:\n  a: ${tags.b}\n  b: ${tags.a}", "", "line 3.*tags.a -> tags.b -> tags.a"),
        ("trainable: digits\nsearch:\n  variants:\n    a: {optimiser.lr: 1}", "", "line 4: search.variants.a"),
        ("trainable: digits\nsearch:\n  trials: 1\n  variants: {a: {}, b: {}}", "", "line 3.*too few for 2 variants"),
        ("trainable: digits\ntags: {a: ${seed}}", "", "line 2.*put quotes around"),
        ("trainable: digits\nsearch:\n  space:\n    seed: {logint: [1, 9], step: 2}", "", "line 4.*has a step"),
    ],
)
def test_an_error_has_its_file_and_line(top, base, message):
    write(top=top, base=base)
    with pytest.raises(orchestration.InputError, match=message):
        read_outline("top.yaml", (), "search" in top)


def test_references_that_double_at_each_level_are_refused():
    levels = "".join(f"  n{level + 1}: ${{params.n{level}}}${{params.n{level}}}\n" for level in range(60))
    write(a=f"{FUNCTION}params:\n  n0: text\n{levels}")
    with pytest.raises(orchestration.InputError, match="over 1,000,000 characters"):
        params_of("a.yaml")
