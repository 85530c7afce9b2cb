"""Time per trial and the driver's memory, for 500 and for 5,000 tiny trials.

python benchmarks/many_trials.py
"""

import contextlib
import subprocess
import sys
import tempfile
import time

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
        if driver.returncode:
            sys.exit("The sweep failed.")
        print(f"{count:5} trials: {seconds:6.1f} s, {seconds / count * 1000:5.1f} ms each; driver {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
