"""Texts for the examples: docstrings of Python's standard library (PSF licence), read from this machine's copy."""

import ast
import csv
import platform
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from orchestration import Location, Splits, cache_folder
from trainables.language_model import LanguageModel
from trainables.language_model.data import TextSettings as AnswerSettings
from trainables.text_classifier import TextClassifier
from trainables.text_classifier.data import TextSettings

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest")
_FEWEST_WORDS, _MOST_WORDS = 4, 40


def docstrings() -> Iterator[tuple[str, str, str]]:
    """Each function's first paragraph, name and package."""
    for package in PACKAGES:
        for file in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and not node.name.endswith("_"):
                    words = (ast.get_docstring(node) or "").partition("\n\n")[0].split()
                    if _FEWEST_WORDS <= len(words) <= _MOST_WORDS:
                        yield " ".join(words), node.name.strip("_"), package


def docstring_table() -> Location:
    (folder := cache_folder() / "examples").mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "docstrings.lock"):
        if not (table := folder / f"docstrings-{platform.python_version()}.csv").exists():
            with (draft := table.with_suffix(".draft")).open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([("docstring", "name", "package"), *docstrings()])
            draft.replace(table)
    return Location(table)


class Packages(TextClassifier):
    class Data(TextSettings):
        path: None = None  # type: ignore[assignment]

    def data(self, settings: Data) -> Splits:
        return super().data(settings.model_copy(update={"path": docstring_table()}))


class FunctionNames(LanguageModel):
    class Data(AnswerSettings):
        path: None = None  # type: ignore[assignment]

    def data(self, settings: Data) -> Splits:
        return super().data(settings.model_copy(update={"path": docstring_table()}))
