"""The manual against the product. The walk-through has a test of its own, which runs it."""

import re
import shlex
import typing
from importlib.metadata import entry_points

import pytest
import typer.main
from pydantic import BaseModel
from ruamel.yaml import YAML
from support import REPOSITORY

from orchestration.cli.main import app
from orchestration.config.document import read_document, shipped_files
from orchestration.config.experiment import Experiment
from orchestration.config.validation import typed_experiment, validate

PAGES = {page: page.read_text() for page in [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]}
SHIPPED = {entry.name: entry for entry in entry_points(group="orchestration.trainables")}


def blocks(language):
    return [block for text in PAGES.values() for block in re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)]


def keys_of(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = annotation.model_fields
        inner = (key for field in fields.values() for key in keys_of(field.annotation))
        return {field.alias or name for name, field in fields.items() if not field.exclude}.union(inner)
    return set().union(*map(keys_of, typing.get_args(annotation)))


def words_in_code(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`+([^`]+)`+", text))))


def test_every_key_of_the_experiment_file_is_in_the_manual():
    assert not keys_of(Experiment) - words_in_code("".join(PAGES.values()))


@pytest.mark.parametrize("name", sorted(SHIPPED))
def test_every_key_of_a_shipped_trainable_is_on_its_page(name):
    trainable, page = SHIPPED[name].load(), REPOSITORY / f"docs/{name.replace('digits', 'tabular')}.md"
    documented = words_in_code(PAGES[page] + PAGES[REPOSITORY / "docs/experiments.md"])
    assert not (keys_of(trainable.Data) | keys_of(trainable.Model)) - documented


def test_every_link_leads_to_a_file_and_a_heading():
    for page, text in PAGES.items():
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (page.parent / path).resolve() if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", PAGES.get(target, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            assert anchor in {"", *anchors}, (page.name, path, anchor)
    assert all(f"docs/{page.name}" in PAGES[REPOSITORY / "README.md"] for page in REPOSITORY.glob("docs/*.md"))


def test_every_command_parses_and_its_overrides_are_valid():
    commands = re.findall(r"(?:^orchestrate|python -m orchestration) (.*)", "".join(blocks("sh")), re.MULTILINE)
    assert len(commands) > 25
    for verb, *arguments in (shlex.split(command, comments=True) for command in commands):
        given = typer.main.get_command(app).commands[verb].make_context(verb, arguments).params
        if given.get("experiment") in shipped_files():
            values = read_document(given["experiment"], given["overrides"] or ()).values
            validate(Experiment, values)
            if values["trainable"] in SHIPPED:
                typed_experiment(values, SHIPPED[values["trainable"]].load())


def test_every_example_of_settings_is_valid():
    examples = [
        values for values in map(YAML(typ="safe").load, blocks("yaml")) if values and "apiVersion" not in values
    ]
    assert len(examples) > 10
    for values in examples:
        runner = {} if {"command", "extends"} & set(values) else {"trainable": "own.py:Own"}
        validate(Experiment, values := read_document({"name": "example"} | runner | values).values)
        if values.get("trainable") in SHIPPED:
            typed_experiment(values, SHIPPED[values["trainable"]].load())
