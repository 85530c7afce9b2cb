"""Accuracy on WikiTableQuestions' development set: against time, or for each option at equal steps.

python benchmarks/table_qa.py FOLDER [KEY=VALUE ...]                the shipped experiment, on Ray, from a cold cache
python benchmarks/table_qa.py FOLDER --options [NAME ...] --seeds 3   short runs in this process
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import pyarrow.parquet as pq

import orchestration

TARGET, MINUTES = 0.33, 60
OPTIONS = {
    "default": {},
    "consistency_1": {"model.consistency": 1},
    "consistency_10": {"model.consistency": 10},
    "sketches": {"model.sketches": 5},
    "no_exploration": {"model.explore": 0},
    "mml": {"model.method": "mml"},
    "sketch_first": {"model.parser": "sketch_first"},
}


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def against_time(path: str, overrides: list[str], scratch: str) -> bool:
    command = [sys.executable, "-m", "orchestration", "run", "wikitablequestions", "--json", f"data.path={path}"]
    began, environment = time.time(), os.environ | {"XDG_CACHE_HOME": scratch}
    printed = subprocess.check_output([*command, f"storage={scratch}", *overrides], env=environment)
    seconds, result = time.time() - began, orchestration.Result.model_validate_json(printed)
    points = pq.read_table(f"{result.folder}/metrics.parquet").to_pylist()
    oracle = {point["step"]: point["value"] for point in points if point["metric"] == "val/oracle_accuracy"}
    for point in points:
        if point["metric"] == "val/accuracy":
            step, since = point["step"], point["time"] - began
            print(f"step {step}, {since:.0f} s: accuracy {point['value']:.4f}, oracle {oracle[step]:.4f}")
    best = result.best.metrics["val/accuracy"]
    print(f"best {best:.4f}, target {TARGET}; {seconds:.0f} s in all, {cpu_seconds():.0f} s of CPU")
    return best >= TARGET and seconds <= 60 * MINUTES


def option_by_option(path: str, names: list[str], seeds: int, steps: int, scratch: str) -> None:
    common = {"data.path": path, "storage": scratch, "mlflow.enabled": False, "trainer.steps": steps}
    common |= {"trainer.validate_every": f"{steps} steps", "trainer.log_every": f"{steps} steps"}
    for name in names:
        began = cpu_seconds()
        runs = (common | OPTIONS[name] | {"seed": seed} for seed in range(seeds))
        scores = [orchestration.run("wikitablequestions", own, local=True).best.metrics for own in runs]
        each = [own["val/accuracy"] for own in scores]
        oracle = statistics.mean(own["val/oracle_accuracy"] for own in scores)
        print(
            f"{name}: accuracy {statistics.mean(each):.4f} ({', '.join(f'{own:.4f}' for own in each)}), "
            f"oracle {oracle:.4f}, {(cpu_seconds() - began) / seeds:.0f} s of CPU a run",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--options", nargs="*", choices=OPTIONS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=1400)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.options is None:
            sys.exit(not against_time(arguments.path, arguments.overrides, scratch))
        option_by_option(arguments.path, arguments.options or list(OPTIONS), arguments.seeds, arguments.steps, scratch)


if __name__ == "__main__":
    main()
