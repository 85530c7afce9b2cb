"""Where MLflow's store is, and the process that mirrors a folder into it. This doesn't import MLflow."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

import psutil

from orchestration.config.values import is_uri
from orchestration.data import files
from orchestration.data.fingerprints import cache_folder, digest
from orchestration.errors import shortened
from orchestration.records.folder import Folder
from orchestration.records.lock import is_held
from orchestration.records.summary import MLFLOW_LINK

_NETWORK_FILESYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "ceph", "beegfs", "fuse", "9p", "wekafs", "afs")
_SQLITE = "sqlite:///"
# `ray job stop` signals every process of a job, and the mirror still has to record the stop.
_START_MIRROR = """
import gc, signal
signal.signal(signal.SIGTERM, signal.SIG_IGN)
gc.set_threshold(500_000)
from orchestration.records.mirror_process import main
main()
"""

MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # The mirror tries again by itself, and shouldn't hold up the command's exit for minutes.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


def tracking_uri(written: str | None, base: Path, storage: str) -> str:
    """The setting, else MLFLOW_TRACKING_URI, else SQLite on a local disk, which alone can lock it safely."""
    uri = written or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        home = storage if _is_local_disk(storage) else Path.home() / ".orchestration"
        return _sqlite_uri(f"{home}/mlflow.db")
    if database := sqlite_file(uri):
        options = "".join(uri.partition("?")[1:])
        return _sqlite_uri(os.path.abspath((base if written else Path.cwd()) / database.expanduser())) + options
    return uri


def tracking_uri_of(folder: Folder) -> str:
    """For a folder on its own: MLFLOW_TRACKING_URI, else where it was last sent, if that is still there."""
    recorded = None if os.environ.get("MLFLOW_TRACKING_URI") else folder.read_json(MLFLOW_LINK).get("uri")
    if recorded and (database := sqlite_file(recorded)) and not database.exists():
        recorded = None
    home = files.parent(folder.location)
    is_in_storage = files.name_of(home) == folder.manifest["name"]
    return tracking_uri(
        recorded, Path.cwd(), files.parent(home) if is_in_storage else str(Path.home() / ".orchestration")
    )


def sqlite_file(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix(_SQLITE).partition("?")[0])) if uri.startswith(_SQLITE) else None


def _sqlite_uri(path: str) -> str:
    """SQLAlchemy reads these two characters as a URI's."""
    return _SQLITE + path.replace("%", "%25").replace("?", "%3F")


def _is_local_disk(location: str) -> bool:
    if is_uri(location):
        return False
    path = Path(location).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return deepest is None or not deepest.fstype.startswith(_NETWORK_FILESYSTEMS)


@contextmanager
def mirroring(folder: Folder, uri: str, warn: Callable[[str], None]) -> Iterator[Callable[[], None]]:
    """Keeps MLflow up to date from another process, so that training never waits for it.

    Yields a function to call once the folder is complete, if there is other work to do before leaving.
    """
    shown = files.without_credentials(uri)
    if folder.read_json(MLFLOW_LINK).get("uri") != shown:
        folder.write_json(MLFLOW_LINK, {"uri": shown, "run_id": None})
    with suppress(OSError):
        files.write(str(_mark_of(uri)), b"", durable=False)
    # Either may hold a password, which a command line would show to everyone.
    places = {"MLFLOW_TRACKING_URI": uri, "ORCHESTRATION_MIRRORED_FOLDER": folder.location}
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START_MIRROR],
            env=MLFLOW_DEFAULTS | os.environ | places | {"PYTHONPATH": python_path()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,  # it outlives a Ctrl-C, to record the stop
        )
        assert process.stdin and process.stdout
        try:
            yield process.stdin.close
        finally:
            process.stdin.close()
            with process.stdout:
                problem = process.stdout.read().strip()
            if process.wait():
                log.seek(0)
                problem = problem or shortened(log.read(), 2000)
                warn(
                    files.without_credentials(f"MLflow at {uri} is not up to date: {problem}\n")
                    + f"Nothing is lost. To catch up: orchestrate sync {shlex.quote(str(folder))}"
                )


def catch_up(folder: Folder, warn: Callable[[str], None]) -> None:
    """Syncs a folder unasked. Anyone may have written the folder, so only to a store that this user has used."""
    uri = tracking_uri_of(folder)
    is_linked = folder.read_json(MLFLOW_LINK).get("uri") == files.without_credentials(uri)
    if is_linked and _mark_of(uri).exists() and not is_held(folder):  # a running command has its own mirror
        with suppress(OSError), mirroring(folder, uri, warn):
            pass


def end_stale_runs(folder: Folder, warn: Callable[[str], None]) -> None:
    """Ends the MLflow runs that still look as if they were running, after a command and its mirror died."""
    if folder.read_json(MLFLOW_LINK).get("is_live"):
        catch_up(folder, warn)


def _mark_of(uri: str) -> Path:
    return cache_folder() / f"store-{digest(uri)}"


def python_path() -> str:
    """Lets a child process import this copy of the package, installed or not."""
    home = str(Path(__file__).parents[2])
    return os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), "site-packages" not in home and home]))  # type: ignore[list-item]
