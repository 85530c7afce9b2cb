"""What the user's code prints in a Ray process, to be shown by the driver."""

import os
import re
import sys
import tempfile

_RAYS_LOG_MARKS = re.compile(r"^:(task_name|actor_name|job_id):.*\n", re.MULTILINE)


class PrintCapture:
    """Collects what the user's code prints, in this process and in its data loaders."""

    def __init__(self) -> None:
        descriptor, path = tempfile.mkstemp()
        sys.stdout = sys.stderr = open(path, "a", buffering=1, encoding="utf-8", errors="replace")  # noqa: SIM115
        self.reader = os.fdopen(descriptor, encoding="utf-8", errors="replace", newline="")
        os.unlink(path)

    def take(self) -> str:
        return _RAYS_LOG_MARKS.sub("", self.reader.read())
