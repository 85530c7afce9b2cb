"""What holds for any settings, overrides, sample order and split, on seeded random cases."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from orchestration import DataSettings, Fold, InputError, split_rows
from orchestration.config import keys, yaml_text
from orchestration.config.document import read_document, shipped_files
from orchestration.config.experiment import Experiment
from orchestration.config.validation import dotted_keys, validate
from orchestration.data.order import Order
from orchestration.planning.outline import read_outline

# Text that YAML, a shell or a dotted key could take for something else.
WORDS = [
    "a",
    "no",
    "null",
    "007",
    "1e-3",
    "1.10",
    "2024-01-02",
    "a: b",
    "run #2",
    "é ü",
    "[x",
    "*a",
    " ",
    "",
    "x=y",
    "~",
]


def cases(count):
    return (random.Random(seed) for seed in range(count))


def any_value(draw, depth=2):
    kinds = [None, draw.random() < 0.5, draw.randint(-2, 99), draw.random() * 10 ** draw.randint(-9, 20), *WORDS[:4]]
    if depth and draw.random() < 0.4:
        items = [any_value(draw, depth - 1) for _ in range(draw.randint(0, 3))]
        return draw.choice([items, dict(zip(draw.sample(WORDS, 3), items, strict=False))])
    return draw.choice([*kinds, *draw.sample(WORDS, 3)])


def test_settings_come_back_from_yaml_as_they_were():
    for draw in cases(300):
        settings = {"model": {"free": any_value(draw, 3)}, "name": any_value(draw)}
        assert repr(yaml_text.parse(yaml_text.dump(settings), "")[0]) == repr(settings)


@pytest.mark.slow
def test_any_value_at_any_key_is_taken_and_saved_faithfully_or_refused_with_its_place():
    known, taken = dotted_keys(Experiment), 0
    for draw in cases(400):
        key, value = draw.choice(known), any_value(draw)
        try:
            _, outline = read_outline("own_model", {key: value}, searching=None)
        except InputError as error:
            assert key.partition(".")[0] in str(error) or "search" in str(error), (key, value)
            continue
        taken += 1
        saved = yaml_text.parse(yaml_text.dump(outline.dump()), "")[0]
        assert validate(Experiment, saved).dump() == outline.dump(), (key, value)
    assert 40 < taken < 360


def test_a_damaged_file_is_read_or_refused_with_its_name():
    texts, refused = [path.read_text() for path in shipped_files().values()], 0
    for draw in cases(200):
        text = list(draw.choice(texts))
        for _ in range(draw.randint(1, 3)):
            text[draw.randrange(len(text))] = draw.choice([*":-[]{},#&*!|>'\"%@?\t\n 0\0", "", "\n- ", "<<: "])
        Path("damaged.yaml").write_text("".join(text))
        try:
            read_outline("damaged.yaml", (), searching=None)
        except InputError as error:
            refused += 1
            assert str(error).startswith("damaged.yaml")
    assert 40 < refused < 200


def test_overrides_equal_editing_the_file_in_their_order():
    Path("base.yaml").write_text("name: base\ntrainable: digits\nmodel: {a: {x: 1, y: 2}, b: 3}\n")
    for draw in cases(200):
        expected, overrides = {"a": {"x": 1, "y": 2}, "b": 3}, []
        for _ in range(draw.randint(1, 5)):
            path = draw.choice(["a", "a.x", "a.z", "b"])
            value = {"x": any_value(draw)} if path == "a" else any_value(draw)
            overrides.append(f"model.{path}={json.dumps(value, ensure_ascii=False)}")
            (expected["a"] if "." in path else expected)[path[-1]] = value
        assert read_document("base.yaml", overrides).values["model"] == expected, overrides


def test_flat_settings_rebuild_the_whole_and_leave_it_unchanged():
    for path in shipped_files().values():
        values = read_document(path).values
        before = json.dumps(values)
        plain = {name: section for name, section in values.items() if name != "search"}
        assert keys.with_values({}, keys.flatten(plain)) == plain
        keys.with_values(values, dict.fromkeys(keys.flatten(plain), "changed"))
        assert json.dumps(values) == before


def test_sample_order_covers_each_epoch_and_ignores_resumes_and_worker_counts():
    for draw in cases(200):
        samples, size = draw.randint(1, 60), draw.randint(1, 20)
        order = Order(samples, size, draw.randrange(2**40), *(draw.random() < 0.5 for _ in range(3)))
        steps = order.steps_per_epoch
        whole = list(order.draws(0, 3 * steps))
        for epoch in range(3):
            rows = torch.cat([one.rows for one in whole[epoch * steps : (epoch + 1) * steps]]).tolist()
            assert len(set(rows)) == len(rows) == (samples // size * size or samples if order.drop_last else samples)
            assert set(rows) <= set(range(samples))
            assert order.shuffle or rows == sorted(rows)
        stop = draw.randint(0, 3 * steps)
        assert order.samples_by(stop) == sum(len(one.rows) for one in whole[:stop])

        def seeded(draws):
            return [(row, one.seed + place) for one in draws for place, row in enumerate(one.rows.tolist())]

        resumed, workers = [*order.draws(0, stop), *order.draws(stop, 3 * steps)], draw.randint(1, 5)
        assert seeded(piece for one in resumed for piece in one.pieces(workers)) == seeded(whole)


def population(draw):
    count, generator = draw.randint(30, 200), np.random.default_rng(draw.randrange(2**32))
    classes = draw.choice([None, generator.zipf(2, count) % draw.randint(2, 9)])
    return count, classes, draw.choice([None, generator.permutation(count) % draw.randint(15, count)])


def test_shares_partition_the_rows_keep_groups_whole_and_follow_the_classes():
    for draw in cases(120):
        count, classes, groups = population(draw)
        settings = DataSettings(val=draw.uniform(0.15, 0.4), test=draw.choice([0, 0.3]), split_seed=draw.randint(-9, 9))
        rows = split_rows(count, settings, classes, groups)
        assert sorted(np.concatenate(rows)) == list(range(count))
        assert np.array_equal(
            rows.test, split_rows(count, settings.model_copy(update={"val": 0.1}), classes, groups).test
        )
        if groups is not None:
            assert sum(len(set(groups[own])) for own in rows) == len(set(groups))
            continue
        assert (len(rows.val), len(rows.test)) == (round(settings.val * count), round(settings.test * count))
        if classes is not None and len(rows.test):
            counts = np.bincount(classes)
            shared = counts * (counts > 1)
            expected = shared * len(rows.test) / shared.sum()
            assert np.bincount(classes[rows.test], minlength=len(counts)) == pytest.approx(expected, abs=1)


def test_folds_hold_out_each_row_once_and_never_a_test_row():
    for draw in cases(30):
        (count, classes, groups), folds = population(draw), draw.randint(2, 5)
        each = [split_rows(count, DataSettings(val=Fold(n, folds), test=0.2), classes, groups) for n in range(folds)]
        assert sorted(np.concatenate([each[0].test, *(rows.val for rows in each)])) == list(range(count))
        for rows in each:
            assert len(rows.val) and sorted(np.concatenate(rows)) == list(range(count))
            assert groups is None or sum(len(set(groups[own])) for own in rows) == len(set(groups))
