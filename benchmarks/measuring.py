"""A Python command's seconds and peak memory."""

import subprocess
import sys
import time
from typing import NamedTuple

# A child's peak starts at its parent's, so a small process has to stand between the command and the benchmark.
BETWEEN = """
import resource, subprocess, sys
status = subprocess.run(sys.argv[1:]).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)
sys.exit(status)
"""


class Measured(NamedTuple):
    seconds: float
    megabytes: float  # of the largest process
    printed: str

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.megabytes:,.0f} MB"


def measure(*arguments, **options):
    began, command = time.monotonic(), [sys.executable, "-S", "-c", BETWEEN, sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return Measured(time.monotonic() - began, int(done.stderr.split()[-1]) / 1024, done.stdout)
