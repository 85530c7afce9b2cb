"""The checkpoint file: a torch archive that loads with `weights_only=True`."""

import io
import pickle
import zipfile
from contextvars import ContextVar
from typing import Any, BinaryIO

import numpy as np
import torch

from orchestration.data import files
from orchestration.errors import InputError

FORMAT = 1

# While we save, every tensor is labelled as the CPU's, so that a plain `torch.load` works on a machine with no GPU.
_location: ContextVar[str | None] = ContextVar("location", default=None)
torch.serialization.register_package(0, lambda storage: _location.get(), lambda storage, location: None)


class DamagedCheckpoint(InputError):
    pass


def save(state: dict[str, Any], file: BinaryIO) -> None:
    token = _location.set("cpu")
    try:
        torch.save({"format": FORMAT, **state}, file)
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


def load(location: str) -> Any:
    shown = files.without_credentials(location)
    try:
        buffer = io.BytesIO(files.read(location))
        # torch doesn't check the archive's checksums.
        if zipfile.is_zipfile(buffer) and zipfile.ZipFile(buffer).testzip():
            raise DamagedCheckpoint(f"{shown} is damaged: a checksum is wrong.")
        buffer.seek(0)
        return torch.load(buffer, weights_only=True, map_location="cpu")
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{shown} is missing.") from None
    except pickle.PickleError, RuntimeError, EOFError, ValueError, LookupError, zipfile.BadZipFile:
        problem = "is damaged, or holds objects that only unpickling could load (save a state_dict instead)"
        raise DamagedCheckpoint(f"{shown} {problem}.") from None


def load_head(checkpoint: str, name: str) -> dict[str, Any]:
    """A task's own part is a file beside the checkpoint, shared with the other checkpoints in which it is the same."""
    return dict(load(files.join(files.parent(checkpoint), files.name_of(name))))


def side_files_of(checkpoint: str) -> list[str]:
    return list((load_ours(checkpoint).get("heads") or {"files": {}})["files"].values())


def load_ours(location: str) -> dict[str, Any]:
    state = load(location)
    shown = files.without_credentials(location)
    if not isinstance(state, dict) or not {"format", "progress"} <= set(state):
        raise InputError(f"{shown} is not one of our checkpoints. To take its weights, use trainer.pretrained.")
    if state["format"] > FORMAT:
        raise InputError(f"{shown} has format {state['format']}, from a newer release. Upgrade orchestration.")
    return state
