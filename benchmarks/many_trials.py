"""Time per trial, the driver's memory and the report's time, for 500 and for 5,000 tiny trials.

python benchmarks/many_trials.py
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SWEEP = "sweep digits search.algorithm=random search.scheduler=none trainer.epochs=1 storage=."


def main() -> None:
    for count in (500, 5000):
        with tempfile.TemporaryDirectory() as folder:
            began, peak = time.perf_counter(), 0
            program = [sys.executable, "-m", "orchestration", *SWEEP.split(), f"search.trials={count}"]
            driver = psutil.Popen(program, cwd=folder, stdout=subprocess.DEVNULL)
            while driver.poll() is None:
                with contextlib.suppress(psutil.Error):
                    peak = max(peak, driver.memory_info().rss)
                time.sleep(0.1)
            seconds = time.perf_counter() - began
            subprocess.run(
                [*program[:3], "report", "digits", "--storage=."], cwd=folder, check=True, capture_output=True
            )
            reporting = time.perf_counter() - began - seconds
            shutil.copy(next(Path(folder).glob("*/*/report.html")), Path(tempfile.gettempdir(), f"report-{count}.html"))
        if driver.returncode:
            sys.exit("The sweep failed.")
        print(f"{count:5} trials: {seconds:6.1f} s, {seconds / count * 1000:5.1f} ms each; driver {peak / 1e6:.0f} MB")
        print(f"      report: {reporting:.1f} s, MLflow included; kept as report-{count}.html among temporary files")


if __name__ == "__main__":
    main()
