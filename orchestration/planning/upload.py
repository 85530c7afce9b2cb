"""What would go wrong if the current folder were sent with `ray job submit --working-dir .`."""

import os
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

MOST_BYTES = 100 * 2**20
_NEVER_SENT = (".git", ".venv", "venv", "__pycache__")


def upload_problems(needed: Iterable[str]) -> Iterator[str]:
    here = Path.cwd()
    inside = sorted({Path(path).relative_to(here).as_posix() for path in needed if Path(path).is_relative_to(here)})
    if not inside or (sent := _files_sent()) is None:
        return
    folders = {parent.as_posix() for name in sent for parent in Path(name).parents}
    for name in (name for name in inside if name not in sent and name not in folders):
        yield f"A Ray job wouldn't get {name}, since it is ignored by a .gitignore or .rayignore."
    sizes: Counter[str] = Counter()
    for name in filter(os.path.isfile, sent):
        sizes[name.partition("/")[0]] += os.path.getsize(name)
    if sizes.total() > MOST_BYTES:
        largest = ", ".join(f"{name} {size >> 20} MiB" for name, size in sizes.most_common(3) if size >> 20)
        yield (
            f"This folder has {sizes.total() >> 20} MiB to upload for a Ray job, which takes {MOST_BYTES >> 20} once "
            f"zipped: {largest}. Name what isn't needed in .rayignore, and keep data where every node sees it."
        )


def _files_sent() -> set[str] | None:
    """Ray follows git's rules, so git can say, whether or not this is a repository. None without git."""
    rules = ["--exclude-per-directory=.gitignore", *(f"--exclude={name}" for name in _NEVER_SENT)]
    rules += ["--exclude-from=.rayignore"] if os.path.exists(".rayignore") else []
    try:
        with tempfile.TemporaryDirectory() as empty:
            subprocess.run(["git", "init", "--bare", empty], check=True, capture_output=True)
            command = ["git", f"--git-dir={empty}", "--work-tree=.", "ls-files", "--others", "-z", *rules]
            return set(os.fsdecode(subprocess.check_output(command, timeout=5)).split("\0")[:-1])
    except OSError, subprocess.SubprocessError:
        return None
