"""A task for each world, from GraphLog's folder layout or from the generator."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from torch import Tensor
from torch.utils.data import TensorDataset

from orchestration import InputError, SettingError, Splits, Tasks, files, suggest
from trainables.graphlog.encoding import Encoder, Placed, parsed
from trainables.graphlog.generation import GROUPS, LABELS, generate
from trainables.graphlog.settings import Generation, WorldSettings

SPLITS = ("train", "valid", "test")  # also the names of the groups of worlds
_GENERATED_BY_DEFAULT = 5


def load_worlds(settings: WorldSettings, known: list[str]) -> Tasks:
    """A pretrained model's `known` relations keep their numbers, if they include all of these."""
    labels = _read_labels(files.join(root, "train", "label2id.json")) if (root := settings.path) else LABELS
    labels = known if set(labels) <= set(known) else labels
    if not root:
        names = _chosen(settings.worlds or _GENERATED_BY_DEFAULT, GROUPS)
        return Tasks({name: _generated(name, settings.generate, labels) for name in names}, {"classes": labels})
    groups = _groups(root)
    folders = {name: files.join(root, groups[name], name) for name in _chosen(settings.worlds, groups)}
    return Tasks({name: _read_world(folder, labels) for name, folder in folders.items()}, {"classes": labels})


def read_lines(location: str) -> list[Placed]:
    shown = files.without_credentials(location)
    lines = enumerate(_read(location).splitlines(), 1)
    if not (records := [parsed(f"{shown}, line {number}", line) for number, line in lines if line.strip()]):
        raise InputError(f"{shown}: has no graphs.")
    return records


def _read(location: str) -> bytes:
    if not files.info(location).is_file:
        layout = "GraphLog's layout has train/label2id.json, and train, valid and test.jsonl in train/WORLD/."
        raise InputError(f"There is no file {files.without_credentials(location)}. {layout}")
    return files.read(location)


def _read_labels(location: str) -> list[str]:
    shown, numbers = parsed(files.without_credentials(location), _read(location))
    is_whole = isinstance(numbers, dict) and all(type(number) is int for number in numbers.values())
    if not is_whole or sorted(numbers.values()) != list(range(len(numbers))) or not 0 < len(numbers) < 2**15:
        raise InputError(f"{shown}: should number the relations from 0, with no gap or repeat, and under 32,768.")
    return sorted(numbers, key=numbers.get)


def _groups(root: str) -> dict[str, str]:
    """The group of each world, with rule_2 before rule_10."""
    groups: dict[str, str] = {}
    for group in SPLITS:
        names = [
            PurePosixPath(entry.path).name for entry in files.listing(files.join(root, group)) if not entry.is_file
        ]
        for name in sorted(names, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)):
            if not name.startswith((".", "__")) and groups.setdefault(name, group) != group:
                raise SettingError("data.path", f"has a world {name} in both {groups[name]}/ and {group}/.")
    return groups


def _chosen(wanted: int | list[str] | None, groups: dict[str, str]) -> list[str]:
    if isinstance(wanted, list):
        for name in wanted:
            if name not in groups:
                raise SettingError("data.worlds", f"has '{name}', which is no world here. {suggest(name, groups)}")
            if wanted.count(name) > 1:
                raise SettingError("data.worlds", f"has '{name}' twice.")
        return wanted
    names = [name for name, group in groups.items() if group == "train"]
    if len(names) < (wanted or 1):
        raise SettingError("data.worlds", f"asks for {wanted or 'the'} training worlds, and there are {len(names)}.")
    return names[:wanted]


def _read_world(folder: str, labels: list[str]) -> Splits:
    encoder, graph = Encoder(labels), files.join(folder, "meta_graph.jsonl")
    splits = (encoder.questions(read_lines(files.join(folder, f"{split}.jsonl"))) for split in SPLITS)
    if not files.exists(graph):
        return _as_splits(splits, labels, None)
    return _as_splits(splits, labels, encoder.world_graph(*parsed(files.without_credentials(graph), _read(graph))))


def _generated(name: str, settings: Generation, labels: list[str]) -> Splits:
    encoder, world = Encoder(labels), generate(name, settings)
    splits = (encoder.questions((name, question) for question in world.splits[split]) for split in SPLITS)
    return _as_splits(splits, labels, encoder.world_graph(name, {"edges": world.world_graph}))


def _as_splits(splits: Iterable[TensorDataset], labels: list[str], world_graph: Tensor | None) -> Splits:
    train, valid, test = splits
    answers = train.tensors[2]
    info = {"classes": labels, "commonest": int(answers.bincount().argmax()), "world_graph": world_graph}
    return Splits(train, valid, test, info, labels=answers)
