"""A checkpoint without what only training needs, which is two thirds of it under Adam.

It is made without torch, whose import would keep the command waiting. A checkpoint is a zip archive of one pickle and
the tensors' bytes. Nothing that the pickle names is imported or called here: names are only written out again.
"""

import io
import pickle
import shutil
import zipfile
from collections import OrderedDict
from typing import Any, BinaryIO, NamedTuple

_ONLY_FOR_TRAINING = ("optimizers", "optimizer", "actors", "iterables", "ranks")


class _Name(NamedTuple):
    module: str
    name: str

    def __call__(self, *arguments: Any) -> _Call:
        return _Call(self, arguments)


class _Call:
    def __init__(self, function: _Name, arguments: tuple[Any, ...]) -> None:
        self.function, self.arguments = function, arguments


class _Storage(NamedTuple):
    description: tuple[Any, ...]  # its third item names a file of the archive


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Name(module, name)

    def persistent_load(self, description: Any) -> _Storage:
        return _Storage(description)


class _Writer(pickle._Pickler):
    """The pickler that is written in Python, since the other can't write a name without importing it."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=2)
        self.file = file
        self.storages: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        self.storages.add(value.description[2])
        return value.description

    def reducer_override(self, value: Any) -> Any:
        return (value.function, value.arguments) if isinstance(value, _Call) else NotImplemented

    def save(self, value: Any, save_persistent_id: bool = True) -> None:
        if isinstance(value, _Name):
            self.file.write(pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode())
        else:
            super().save(value, save_persistent_id)  # type: ignore[misc]


def write_weights(checkpoint: BinaryIO, out: BinaryIO) -> None:
    """A checkpoint with objects other than plain values and tensors is copied whole."""
    try:
        archive = zipfile.ZipFile(checkpoint)
        root = archive.namelist()[0].partition("/")[0]
        state = _Reader(io.BytesIO(archive.read(f"{root}/data.pkl"))).load()
        writer = _Writer(pickled := io.BytesIO())
        writer.dump({name: part for name, part in state.items() if name not in _ONLY_FOR_TRAINING})
    except pickle.PickleError, TypeError, AttributeError:
        checkpoint.seek(0)
        shutil.copyfileobj(checkpoint, out)
        return
    with zipfile.ZipFile(out, "w") as smaller:
        smaller.writestr(f"{root}/data.pkl", pickled.getvalue())
        for name in ["byteorder", "version", *(f"data/{key}" for key in sorted(writer.storages))]:
            entry = archive.getinfo(f"{root}/{name}")
            with archive.open(entry) as source, smaller.open(entry.filename, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target, 2**22)
