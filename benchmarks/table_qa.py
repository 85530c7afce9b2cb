"""Accuracy on WikiTableQuestions' development set: against time, or for each option at equal steps.

python benchmarks/table_qa.py FOLDER [KEY=VALUE ...]                the shipped experiment, on Ray, from a cold cache
python benchmarks/table_qa.py FOLDER --options [NAME ...] --seeds 3   short runs in this process
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time

import psutil
import pyarrow.parquet as pq

import orchestration

TARGET, MINUTES = 0.33, 60
MAPO = {"model.method": "mapo"}
OPTIONS = {
    "mml": {"model.method": "mml"},
    "mapo": MAPO,
    "consistency_1": MAPO | {"model.consistency": 1},
    "consistency_10": MAPO | {"model.consistency": 10},
    "sketches": MAPO | {"model.sketches": 5},
    "no_exploration": MAPO | {"model.explore": 0},
    "sketch_first": MAPO | {"model.parser": "sketch_first"},
}


def cpu_seconds(process: psutil.Popen) -> float:
    """Until it ends. Ray's workers are no one's to wait for, so each process is watched."""
    used = {}
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            used |= {own.pid: sum(own.cpu_times()[:2]) for own in [process, *process.children(recursive=True)]}
        time.sleep(1)
    return sum(used.values())


def against_time(path: str, overrides: list[str], scratch: str) -> bool:
    command = [sys.executable, "-m", "orchestration", "run", "wikitablequestions", "--json", f"data.path={path}"]
    began, environment = time.time(), os.environ | {"XDG_CACHE_HOME": scratch}
    with tempfile.TemporaryFile() as printed:
        used = cpu_seconds(psutil.Popen([*command, f"storage={scratch}", *overrides], env=environment, stdout=printed))
        printed.seek(0)
        seconds, result = time.time() - began, orchestration.Result.model_validate_json(printed.read())
    points = pq.read_table(f"{result.folder}/metrics.parquet").to_pylist()
    oracle = {point["step"]: point["value"] for point in points if point["metric"] == "val/oracle_accuracy"}
    for point in points:
        if point["metric"] == "val/accuracy":
            step, since = point["step"], point["time"] - began
            print(f"step {step}, {since:.0f} s: accuracy {point['value']:.4f}, oracle {oracle[step]:.4f}")
    best = result.best.metrics["val/accuracy"]
    print(f"best {best:.4f} on the development set, which chose the checkpoint; target {TARGET}")
    if "test/accuracy" in result.best.metrics:
        print(f"{result.best.metrics['test/accuracy']:.4f} on data.test, which chose nothing")
    print(f"{seconds:.0f} s in all, {used:.0f} s of CPU")
    return best >= TARGET and seconds <= 60 * MINUTES


def option_by_option(path: str, names: list[str], seeds: int, steps: int, scratch: str) -> None:
    common = {"data.path": path, "storage": scratch, "mlflow.enabled": False, "trainer.steps": steps}
    common |= {"trainer.validate_every": f"{steps} steps", "trainer.log_every": f"{steps} steps"}
    for name in names:
        began = time.process_time()
        runs = (common | OPTIONS[name] | {"seed": seed} for seed in range(seeds))
        scores = [orchestration.run("wikitablequestions", own, local=True).best.metrics for own in runs]
        each = [own["val/accuracy"] for own in scores]
        oracle = statistics.mean(own["val/oracle_accuracy"] for own in scores)
        print(
            f"{name}: accuracy {statistics.mean(each):.4f} ({', '.join(f'{own:.4f}' for own in each)}), "
            f"oracle {oracle:.4f}, {(time.process_time() - began) / seeds:.0f} s of CPU a run",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--options", nargs="*", choices=OPTIONS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.options is None:
            sys.exit(not against_time(arguments.path, arguments.overrides, scratch))
        option_by_option(arguments.path, arguments.options or list(OPTIONS), arguments.seeds, arguments.steps, scratch)


if __name__ == "__main__":
    main()
