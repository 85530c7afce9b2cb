"""The splits, with all that is worked out from the training questions before training: once, and then kept on disk."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from orchestration import InputError, SettingError, Splits, cache_folder, digest, files, is_table, split_rows
from orchestration.data import rules
from trainables.table_qa import warm_start
from trainables.table_qa.consistency import similar_questions
from trainables.table_qa.cursors import follow
from trainables.table_qa.generation import generated_questions
from trainables.table_qa.programs import from_saved
from trainables.table_qa.questions import Question
from trainables.table_qa.reading import Reader
from trainables.table_qa.settings import QuestionSettings
from trainables.table_qa.tables import Table
from trainables.table_qa.text import stem

_LAYOUTS = {  # training files, and the development set beside them
    "*random-split-1-train.tsv": "random-split-1-dev.tsv",
    "*train_split_shard_*.jsonl": "dev_split.jsonl",
}
_DEFAULT_SHARE = 0.2
_FEWEST_TABLES = 3  # for a word to be learned: rarer ones are names, which other tables won't have
_PREPARING_CODE = "answers consistency cursors data interpreter operators programs questions tables text warm_start"


class Preparation(NamedTuple):
    vocabulary: list[str]
    programs: dict[str, list[str]]  # by question, in hexadecimal
    neighbours: dict[str, list[tuple[str, float]]]


def load(settings: QuestionSettings, known_words: Sequence[str] = ()) -> tuple[Splits, Preparation]:
    """`known_words` are a pretrained model's, which keep their places."""
    reader = Reader([settings.tables] if settings.tables else [], _folders(settings))
    if settings.path:
        training, development = _files_of(settings.path, settings.train)
        questions = [question for file in training for question in reader.questions(file)]
    elif settings.generate:
        questions, development = generated_questions(settings.generate), None
    else:
        raise SettingError("data.path", "is needed: a file of questions, or the folder of WikiTableQuestions.")
    saved = reader.saved_programs(settings.programs) if settings.programs else {}
    of_training = list(reader.digests)

    val = (development or _DEFAULT_SHARE) if settings.val is None else settings.val
    numbers: dict[Table, int] = {}
    tables = [numbers.setdefault(question.table, len(numbers)) for question in questions]
    contents = [[question.id for question in questions], [question.text for question in questions]]
    rows = split_rows(
        len(questions),
        settings.model_copy(update={"val": val}),
        groups=tables if len(numbers) > 1 else None,
        contents=contents,
    )
    train, validation, test = (
        reader.questions(given) if isinstance(given, str) else [questions[row] for row in split_rows]
        for given, split_rows in zip((None, val, settings.test), rows, strict=True)
    )
    _require_distinct(train, validation, test)

    code = [Path(__file__).with_name(f"{name}.py").read_text("utf-8") for name in _PREPARING_CODE.split()]
    key = digest(
        [code, of_training, [(question.id, question.text) for question in train], settings.search, settings.keep]
    )
    if not (kept := cache_folder() / "table_qa" / f"{key}.json").is_file():
        files.write(str(kept), json.dumps(_prepare(train, saved, settings)).encode())
    prepared = Preparation(*json.loads(kept.read_bytes()))

    covered = sum(map(bool, prepared.programs.values())) / len(train)
    has_categories = any(question.category for question in train)
    return Splits(
        train,
        validation,
        test,
        info={"vocabulary": list(dict.fromkeys([*known_words, *prepared.vocabulary]))},
        description=f"The warm start has programs for {covered:.1%} of the training questions.",
        contents=digest([reader.digests, settings.generate]),
        categories=[question.category or "none" for question in train] if has_categories else None,
    ), prepared


def new_questions(location: str, settings: QuestionSettings, labelled: bool) -> list[Question]:
    """Their own tables come before the experiment's, which may have the same names."""
    if not files.info(location).is_file:
        raise InputError(f"{files.without_credentials(location)}: should be one file of questions.")
    return Reader(last=[*filter(None, [settings.tables]), *_folders(settings)]).questions(location, labelled)


def _folders(settings: QuestionSettings) -> list[str]:
    return [settings.path] if settings.path and not is_table(settings.path) else []


def _files_of(path: str, pattern: str | None) -> tuple[list[str], str | None]:
    if files.info(path).is_file:
        return [path], None
    root = files.locate(path)[1].rstrip("/") + "/"
    names = [entry.path.removeprefix(root) for entry in files.listing(path, recursive=True) if entry.is_file]
    names = [name for name in names if "/." not in f"/{name}"]
    for wanted in [pattern] if pattern else _LAYOUTS:
        if found := [name for name in names if fnmatchcase(name, wanted)]:
            if not pattern and len({files.parent(name) for name in found}) > 1:
                raise SettingError("data.train", f"should choose one split, as in {files.parent(found[0])}/{wanted}")
            training = [files.join(path, name) for name in found]
            beside = [name for layout, name in _LAYOUTS.items() if fnmatchcase(found[0], layout)]
            development = (files.join(files.parent(training[0]), name) for name in beside)
            return training, next(filter(files.exists, development), None)
    if pattern:
        raise SettingError("data.train", "matches no file below data.path.")
    raise SettingError("data.path", f"has no {' or '.join(_LAYOUTS)}. Name the training files in data.train.")


def _require_distinct(train: list[Question], validation: list[Question], test: list[Question]) -> None:
    if repeated := [name for name, count in Counter(question.id for question in train).items() if count > 1]:
        raise InputError(f"Two training questions have the id '{repeated[0]}'.")
    if shared := _in_both(train, validation + test):
        raise InputError(f"The question '{shared[0]}' is both in the training data and held out.")
    if (shared := _in_both(validation, test)) and rules.current().apply_latest():
        problem = f"has the question '{shared[0]}', and so has the validation data, which chooses the checkpoint."
        raise SettingError("data.test", f"{problem} Name other questions, or validate on a share, as in data.val=0.1.")


def _in_both(first: list[Question], second: list[Question]) -> list[str]:
    known = {(which, question.text) for question in first for which in (question.id, question.table)}
    return [one.id for one in second if (one.id, one.text) in known or (one.table, one.text) in known]


def _prepare(train: Sequence[Question], saved: dict[str, list[str]], settings: QuestionSettings) -> Preparation:
    programs = {}
    tables_of: dict[str, set[Table]] = defaultdict(set)
    for question in train:
        given = filter(None, (from_saved(question, text) for text in saved.get(question.id, ())))
        found = [program for program in given if (cursor := follow(question, program)) and cursor.is_right]
        if settings.search and question.answer:
            found += warm_start.search(question, question.answer, settings.search, settings.keep)
        programs[question.id] = [program.hex() for program in warm_start.likeliest(question, found, settings.keep)]
        for word in (*question.words, *(word for column in question.table.columns for word in column.name_words)):
            tables_of[stem(word)].add(question.table)
    if settings.programs and not settings.search and not any(programs.values()):
        problem = "has no program that answers its question. Saved programs fit only the files they were made from."
        raise SettingError("data.programs", problem)
    fewest = min(_FEWEST_TABLES, len({question.table for question in train}))
    vocabulary = sorted(word for word, tables in tables_of.items() if len(tables) >= fewest and not word[0:1].isdigit())
    return Preparation(vocabulary, programs, similar_questions(train))
