"""The JSON Schema for editors."""

import json
from pathlib import Path

import jsonschema
import pytest
from support import PROJECTS, command

from orchestration.config import yaml_text
from orchestration.config.document import read_yaml, shipped_files
from orchestration.config.schema import SCHEMA_FILE, experiment_schema

VALIDATOR = jsonschema.Draft7Validator(json.loads(SCHEMA_FILE.read_text()))


def test_the_shipped_schema_is_current():
    VALIDATOR.check_schema(VALIDATOR.schema)
    assert json.loads(experiment_schema()) == VALIDATOR.schema, "Run: make schema"


@pytest.mark.parametrize("path", [*shipped_files().values(), *PROJECTS.glob("*/*.yaml")], ids=lambda path: path.name)
def test_every_example_fits_it(path):
    VALIDATOR.validate(read_yaml(path)[0])


@pytest.mark.parametrize(
    ("text", "fits"),
    [
        ("optimizer: Adam\nobjective: [val/loss, parameter_count]\nmodel:\nname: 2024", True),
        ("data: {val: 20%, drop: id}\nsearch: {scheduler: asha, fuse: true, space: {seed: [1, 2]}}", True),
        ("trainer: {validate_every: 2 epochs}\ntasks: {memory: 2GB}\nlr_scheduler: {name: cosine, warmup: 0.1}", True),
        ("trainers: {}", False),
        ("trainer: {epoch: 3}", False),
        ("trainer: {epochs: 0}", False),
        ("model: {activation: rleu}", False),
        ("data: {tagret: class}", False),
        ("search: {space: {seed: {log_uniform: [1, 2]}}}", False),
    ],
)
def test_it_takes_short_forms_and_flags_mistakes(text, fits):
    assert VALIDATOR.is_valid(yaml_text.parse(f"trainable: tabular\n{text}", "")[0]) == fits


def test_init_points_editors_to_a_copy():
    command("init", "digits")
    comment, named = Path("digits.yaml").read_text().splitlines()[0].split("=")
    assert (comment, Path(named).read_text()) == ("# yaml-language-server: $schema", SCHEMA_FILE.read_text())
    assert read_yaml(Path("digits.yaml"))[0] == read_yaml(shipped_files()["digits"])[0]
