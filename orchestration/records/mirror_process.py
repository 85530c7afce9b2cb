"""The process that keeps MLflow up to date with one folder, for as long as a command runs."""

import os
import select
import sys
import time

from filelock import FileLock

from orchestration.config.values import is_uri
from orchestration.data.fingerprints import cache_folder
from orchestration.errors import ExperimentError, shortened
from orchestration.records.folder import Folder
from orchestration.records.mirror import Mirror

_SYNC_SECONDS = 2.0
_FIRST_SYNC_SECONDS = 0.25  # a short sweep shouldn't leave all of the work for its end


def follow(folder: Folder, uri: str) -> int:
    """Mirrors until standard input ends, which it does when the command is killed too."""
    # The mirror of a killed command may still be finishing.
    with FileLock(cache_folder() / folder.manifest["id"] if is_uri(folder.location) else folder / ".mirror.lock"):
        mirror = Mirror(folder, uri)
        is_over, interval = False, _FIRST_SYNC_SECONDS
        while True:
            began = time.process_time()
            try:
                mirror.sync(writer_is_gone=is_over)
            except Exception as error:
                if is_over:
                    kind = "" if isinstance(error, ExperimentError) else f"{type(error).__name__}: "
                    print(shortened(f"{kind}{error}", 500))
                    return 1
            if is_over:
                return 0
            # Following many running trials shouldn't take a core from them.
            rest = max(interval, 3 * (time.process_time() - began) * bool(mirror.has_live_runs))
            interval = min(_SYNC_SECONDS, 1.1 * interval)
            is_over = bool(select.select([sys.stdin], [], [], rest)[0])


def main() -> None:
    status = follow(Folder(os.environ["ORCHESTRATION_MIRRORED_FOLDER"]), os.environ["MLFLOW_TRACKING_URI"])
    sys.stdout.flush()
    os._exit(status)  # unloading MLflow's modules would keep the command waiting
