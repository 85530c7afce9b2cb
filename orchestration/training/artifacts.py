"""Files that a trial's own code hands in. They go to its folder, and from there to its MLflow run."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path, PurePosixPath

from orchestration.credentials import redacted_file

Take = Callable[[bool], dict[str, bytes]]  # what is new, by name; told whether a checkpoint is being saved
Inbox = Callable[[], AbstractContextManager[Take]]  # a further source of files

_handed_in: dict[str, bytes] | None = None


def log_artifact(source: str | os.PathLike[str] | bytes, name: str | None = None) -> None:
    """Adds a file, or bytes under a name, to the running trial. Outside a trial, as in `check`, it does nothing."""
    if not name and isinstance(source, bytes):
        raise TypeError("log_artifact needs a name for bytes.")
    path = PurePosixPath(name or Path(os.fsdecode(source)).name)
    if str(path).startswith(("/", "..")) or ".." in path.parts or not path.name or set("?#") & set(str(path)):
        raise ValueError(f"An artifact's name is a relative path, such as plots/loss.png, and not {name!r}.")
    if _handed_in is not None:
        _handed_in[str(path)] = source if isinstance(source, bytes) else Path(source).read_bytes()


@contextmanager
def collecting(inbox: Inbox) -> Iterator[Take]:
    global _handed_in
    pending: dict[str, bytes] = {}
    _handed_in = pending

    def take(is_saving: bool) -> dict[str, bytes]:
        taken = {name: redacted_file(content) for name, content in (pending | take_more(is_saving)).items()}
        pending.clear()
        return taken

    try:
        with inbox() as take_more:
            yield take
    finally:
        _handed_in = None
