"""Files of questions and tables: raw WikiTableQuestions, the original system's JSON Lines, and spreadsheets."""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from orchestration import InputError, digest, files, read_table, suggest
from orchestration.data import rules
from trainables.table_qa.answers import Answer, Value
from trainables.table_qa.questions import MOST_ENTITIES, Entity, Question
from trainables.table_qa.tables import MOST_TYPED_COLUMNS, Column, Table, table_of_text
from trainables.table_qa.text import iso_date, words_of

Record = dict[str, Any]

TABLES = "tables.jsonl"
_NAMES = {"utterance": "question", "targetvalue": "answer", "targetcanon": "canonical"}
_ESCAPES = {"n": "\n", "p": "|", "\\": "\\"}
_RAW_TABLE = re.compile(r"(^|/)\d+-csv/\d+\.[ct]sv$")
_RAW_HEADER = re.compile(rb"(?i)\W*id\W+utterance\W*\t")  # the data set's own files leave quotes unbalanced
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_ROW_NAME = re.compile(r"row_\d+")
_KINDS = {"string_list": "string", "num_list": "number", "datetime_list": "date"}


class Reader:
    """Reads each table once, and keeps a digest of all that it has read."""

    def __init__(self, first: Sequence[str] = (), last: Sequence[str] = ()) -> None:
        self.first, self.last = first, last  # where tables may be: before, and after, beside or above the questions
        self.tables: dict[str, Table] = {}
        self.inline: dict[str, Table] = {}  # by its text
        self.listed: dict[str, dict[str, Table]] = {}
        self.digests: list[str] = []

    def questions(self, location: str, labelled: bool = True) -> list[Question]:
        places = [*self.first, folder := files.parent(location), files.parent(folder), *self.last]
        questions = []
        for line, record in self._records(location):
            with naming(f"{files.without_credentials(location)}, {line}"):
                record = {
                    _NAMES.get(name := "".join(key.lower().split()), name): value for key, value in record.items()
                }
                if "context" in record or "table" not in record:
                    table = self._table(_text(record, "context"), places)
                else:
                    text = _text(record, "table")
                    table = self.inline.get(text) or self.inline.setdefault(text, inline_table(text))
                questions.append(question_of(record, f"{files.name_of(location)}, {line}", table, labelled))
        if not questions:
            raise InputError(f"{files.without_credentials(location)}: has no questions.")
        return questions

    def saved_programs(self, location: str) -> dict[str, list[str]]:
        with naming(files.without_credentials(location)):
            saved = _json_object(self._read(location))
            if not all(
                isinstance(entry, list) and all(isinstance(one, str) for one in entry) for entry in saved.values()
            ):
                raise InputError("should give a list of programs, as text, for each question's id.")
        return saved

    def _records(self, location: str) -> Iterator[tuple[str, Record]]:
        name, shown = files.name_of(location).lower(), files.without_credentials(location)
        if name.endswith(".jsonl"):
            for number, line in enumerate(io.StringIO(self._read(location), newline=None), 1):
                if line.strip():
                    with naming(f"{shown}, line {number}"):
                        yield f"line {number}", _json_object(line)
        elif name.endswith((".tsv", ".tagged")) and _RAW_HEADER.match(files.read(location)):
            lines = _tab_separated(self._read(location))
            filled = [(number, cells) for number, cells in enumerate(lines, 1) if any(cells)]
            for number, cells in filled[1:]:
                if len(cells) != len(header := filled[0][1]):
                    raise InputError(f"{shown}, line {number}: has {len(cells)} cells, and the header {len(header)}.")
                yield f"line {number}", dict(zip(header, cells, strict=True))
        else:
            self.digests.append(digest(files.read(location)))
            records = read_table(location, text=True).to_pylist()
            yield from ((f"row {number}", record) for number, record in enumerate(records, 1))

    def _table(self, name: str, places: list[str]) -> Table:
        for place in places:
            is_list = files.name_of(place).lower().endswith(".jsonl")
            location = name if name.startswith("/") or "://" in name else files.join(place, name)
            if location in self.tables:
                return self.tables[location]
            if not is_list and files.info(location).is_file:
                lines = self._lines(location)
                return self.tables.setdefault(location, table_of_text(files.without_credentials(location), lines))
            if table := self._listed(place if is_list else files.join(place, TABLES)).get(name):
                return self.tables.setdefault(files.join(place, name), table)
        looked = " or ".join(dict.fromkeys(map(files.without_credentials, places)))
        raise InputError(f"there is no table '{name}' in {looked}. data.tables can name another place.")

    def _lines(self, location: str) -> list[list[str]]:
        """The data set's own tables escape with backslashes, and may repeat or leave out a column's name."""
        if not _RAW_TABLE.search(location):
            self.digests.append(digest(files.read(location)))
            return _cells_of(location)
        text = self._read(location)
        if location.endswith(".tsv"):
            return [list(map(_unescaped, cells)) for cells in _tab_separated(text.rstrip("\r\n"))]
        return _comma_separated(text)

    def _listed(self, location: str) -> dict[str, Table]:
        if location not in self.listed:
            self.listed[location] = {}
            for line, record in self._records(location) if files.exists(location) else ():
                with naming(where := f"{files.without_credentials(location)}, {line}"):
                    if (rows := _in_row_order(record.get("row_ents"))) and rules.current().apply_latest():
                        record["row_ents"] = rows
                        self.digests.append(digest(rows))  # what was found under another order doesn't hold
                    self.listed[location][_text(record, "name")] = _typed_table(record, where)
        return self.listed[location]

    def _read(self, location: str) -> str:
        self.digests.append(digest(content := files.read(location)))
        try:
            return content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InputError(f"{files.without_credentials(location)}: is not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def naming(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from None


def inline_table(text: str) -> Table:
    return table_of_text("the table", _cells_of(text.encode()))


def _cells_of(source: str | bytes) -> list[list[str]]:
    table = read_table(source, text=True)
    rows = (["" if cell is None else str(cell) for cell in row.values()] for row in table.to_pylist())
    return [table.column_names, *rows]


def question_of(record: Record, default_id: str, table: Table, labelled: bool) -> Question:
    text, answer = _unescaped(_text(record, "question")), None
    words, entities = _prepared(record) if "entities" in record else (words_of(text), None)
    if labelled and "entities" in record:
        match record.get("answer"):
            case [str(texts), str(forms)]:
                answer = _answer(_items(texts), forms)
            case _:
                raise InputError('"answer" should be the pair of targetValue and targetCanon.')
    elif labelled:
        given = record.get("answer")
        items = list(map(str, given)) if given and isinstance(given, list) else _items(_text(record, "answer"))
        answer = _answer(items, record.get("canonical"))
    name, category = ("" if record.get(key) is None else str(record[key]) for key in ("id", "category"))
    return Question(name or default_id, text, words, table, answer, category or None, entities)


def _answer(texts: list[str], forms: Any) -> Answer:
    if forms and len(_items(str(forms))) != len(texts):
        raise InputError("targetValue and targetCanon should have equally many items.")
    return Answer(texts, _items(str(forms)) if forms else None)


def _prepared(record: Record) -> tuple[list[str], list[Entity]]:
    """The original's tokens and entities are kept as they are, since its saved programs count on them."""
    try:
        words = [token.lower() for token in record["tokens"]]
        entities = [
            Entity(
                int(entity["token_start"]), int(entity["token_end"]), _typed(entity["value"], _KINDS[entity["type"]])
            )
            for entity in record["entities"]
        ]
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f'its "tokens" or "entities" are not in the original\'s form: {error!r}') from None
    if len(entities) > MOST_ENTITIES:
        raise InputError(f"has {len(entities)} entities, and the limit is {MOST_ENTITIES}.")
    if not all(entity.values and 0 <= entity.start < entity.end <= len(words) for entity in entities):
        raise InputError("each entity should have a value, and lie within the tokens.")
    return words, entities


def _in_row_order(names: Any) -> list[str] | None:
    """The original lists rows in any order, and goes by the N of `row_N`. None if there is nothing to change."""
    if not (isinstance(names, list) and all(isinstance(name, str) and _ROW_NAME.fullmatch(name) for name in names)):
        return None
    ordered = sorted(names, key=lambda name: int(name.removeprefix("row_")))
    return ordered if ordered != names else None


def _typed_table(record: Record, where: str) -> Table:
    try:
        rows, sources, columns = [record["kg"].get(row, {}) for row in record["row_ents"]], dict[str, int](), []
        for prop in record["props"]:
            name, _, suffix = prop.removeprefix("r.").rpartition("-")
            if suffix not in ("string", "number", "num2", "date"):
                raise ValueError(f"{prop} should end in -string, -number, -num2 or -date")
            cells = [_typed(row.get(prop, []), suffix) for row in rows]
            columns.append((name.replace("_", " "), suffix, sources.setdefault(name, len(sources)), cells))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"is not a table in the original's form: {error!r}") from None
    if not 0 < len(columns) <= MOST_TYPED_COLUMNS:
        raise InputError(f'has {len(columns)} "props", and should have 1 to {MOST_TYPED_COLUMNS}.')
    return Table(where, len(rows), lambda: [Column(*column) for column in columns])


def _typed(values: Any, kind: str) -> tuple[Value, ...]:
    if not isinstance(values, list):
        raise TypeError(f"{values!r} should be a list")
    if kind == "date":
        return tuple(filter(None, map(iso_date, values)))
    return tuple(map(str, values)) if kind == "string" else tuple(map(float, values))


def _text(record: Mapping[str, Any], name: str) -> str:
    if name not in record:
        raise InputError(f"has no '{name}'. {suggest(name, record)}")
    if record[name] is None or not (text := str(record[name]).strip()):
        raise InputError(f"its '{name}' is empty.")
    return text


def _json_object(text: str) -> Record:
    try:
        found = json.loads(text)
    except ValueError as error:
        raise InputError(f"isn't valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError("should be a JSON object.")
    return found


def _comma_separated(text: str) -> list[list[str]]:
    try:
        return [cells for cells in csv.reader(io.StringIO(text, newline=None), escapechar="\\") if cells]
    except csv.Error as error:
        raise InputError(f"the table can't be read as CSV: {error}.") from None


def _tab_separated(text: str) -> list[list[str]]:
    """A quote is an ordinary character, unless a spreadsheet has put the whole cell in quotes."""

    def unquoted(cell: str) -> str:
        return quoted[1].replace('""', '"') if (quoted := _QUOTED.fullmatch(cell)) else cell

    return [[unquoted(cell.strip()) for cell in line.split("\t")] for line in io.StringIO(text, newline=None)]


def _items(text: str) -> list[str]:
    return [_unescaped(item.strip()) for item in text.split("|")]


def _unescaped(text: str) -> str:
    return re.sub(r"\\([np\\])", lambda found: _ESCAPES[found[1]], text)
