"""The checkpoint file: a torch archive that loads with `weights_only=True`."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from typing import Any, BinaryIO

import numpy as np
import torch

from orchestration.data import files
from orchestration.errors import InputError
from orchestration.training.checkpointing import frozen_file, shards

FORMAT = 2
_WHOLE_FORMAT = 1  # a checkpoint that needs no file of frozen weights and no shards stays open to earlier releases

# While we save, every tensor is labelled as the CPU's, so that a plain `torch.load` works on a machine with no GPU.
_location: ContextVar[str | None] = ContextVar("location", default=None)
torch.serialization.register_package(0, lambda storage: _location.get(), lambda storage, location: None)


class DamagedCheckpoint(InputError):
    pass


def save(state: dict[str, Any], file: BinaryIO) -> None:
    token = _location.set("cpu")
    try:
        torch.save({**state, "format": FORMAT if {"frozen", "shards"} & state.keys() else _WHOLE_FORMAT}, file)
    finally:
        _location.reset(token)


def encode(state: dict[str, Any]) -> bytes:
    save(state, buffer := io.BytesIO())
    return buffer.getvalue()


def copied(state: dict[str, Any]) -> dict[str, Any]:
    """On the CPU. Unpickling is safe for bytes that were made a moment ago, and is much faster."""
    return dict(torch.load(io.BytesIO(encode(state)), weights_only=False, map_location="cpu"))


def without_numpy(value: Any) -> Any:
    """A schedule that computes with NumPy gives rates that only unpickling could load."""
    if type(value) is dict:
        return {name: without_numpy(part) for name, part in value.items()}
    if type(value) is list:
        return list(map(without_numpy, value))
    return value.item() if isinstance(value, np.generic) else value


def require_loadable(part: Any, what: str) -> None:
    """Finds out now, and not at a resume days later, that something could only be loaded by unpickling."""
    try:
        torch.load(io.BytesIO(encode({"part": part})), weights_only=True, map_location="meta")
    except (pickle.PickleError, AttributeError, TypeError) as error:
        culprit = str(error).partition("GLOBAL ")[2].partition(" ")[0] or error
        allowed = "numbers, text, bytes that aren't empty, lists, dicts and tensors"
        raise InputError(f"{what} can't go in a checkpoint ({culprit}). Use only {allowed}.") from None


def load(location: str, frozen: Mapping[str, torch.Tensor] = {}, rank: int = 0, ranks: int = 1) -> Any:
    """With the weights that other files hold for it. `frozen` has any that are at hand, by their digests."""
    state = read(location)
    if _is_ours(state) and "shards" in state:
        return shards.joined(state, location, read, rank, ranks)
    return frozen_file.with_frozen(state, location, read, frozen) if _is_ours(state) and "frozen" in state else state


def make_whole(location: str) -> None:
    """Writes the frozen weights into a checkpoint. They pass through the file cache, and not this process's memory."""
    with ExitStack() as stack:

        def mapped(location: str) -> Any:
            return read(stack.enter_context(files.on_this_machine(location)), is_mapped=True)

        if "frozen" in (state := mapped(location)):
            with files.drafting(location) as file:
                save(frozen_file.with_frozen(state, location, mapped, {}), file)


def read(location: str, is_mapped: bool = False) -> Any:
    """One file, as it is."""
    shown = files.without_credentials(location)
    try:
        with files.on_this_machine(location) as path, open(path, "rb") as file:
            # torch doesn't check the archive's checksums.
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():
                raise DamagedCheckpoint(f"{shown} is damaged: a checksum is wrong.")
            file.seek(0)
            return torch.load(path if is_mapped else file, weights_only=True, map_location="cpu", mmap=is_mapped)
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{shown} is missing.") from None
    except pickle.PickleError, RuntimeError, EOFError, ValueError, LookupError, zipfile.BadZipFile:
        problem = "is damaged, or holds objects that only unpickling could load (save a state_dict instead)"
        raise DamagedCheckpoint(f"{shown} {problem}.") from None


def load_head(checkpoint: str, name: str) -> dict[str, Any]:
    """A task's own part is a file beside the checkpoint, shared with the other checkpoints in which it is the same."""
    return dict(load(files.join(files.parent(checkpoint), files.name_of(name))))


def side_files_of(checkpoint: str) -> list[str]:
    state = read(checkpoint)
    heads, shard_files = (state.get("heads") or {"files": {}})["files"], state.get("shards", {"files": []})["files"]
    return [*heads.values(), *shard_files, *([state["frozen"]["file"]] if "frozen" in state else [])]


def _is_ours(state: Any) -> bool:
    return isinstance(state, dict) and {"format", "progress"} <= set(state)


def load_ours(location: str, frozen: Mapping[str, torch.Tensor] = {}, rank: int = 0, ranks: int = 1) -> dict[str, Any]:
    state = load(location, frozen, rank, ranks)
    shown = files.without_credentials(location)
    if not _is_ours(state):
        raise InputError(f"{shown} is not one of our checkpoints. To take its weights, use trainer.pretrained.")
    if state["format"] > FORMAT:
        raise InputError(f"{shown} has format {state['format']}, from a newer release. Upgrade orchestration.")
    return state
