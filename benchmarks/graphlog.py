"""The shipped graphlog experiment against its target, and whether GraphLog's findings hold on generated worlds.

python benchmarks/graphlog.py [shipped] [networks] [forgetting] [adaptation] [--seeds 3] [--storage FOLDER]

With --storage, a benchmark that was stopped carries on.
"""

import argparse
import contextlib
import io
import itertools
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict

import numpy as np
import pyarrow.parquet as pq

import orchestration
from trainables.graphlog.generation import generate
from trainables.graphlog.settings import Generation

SHARING = ("nothing", "composition", "representation")
UPDATES = (0, 5, 10, 20, 40, 100)
# One rate throughout, so that neither a late world nor a short run is held back by a schedule.
COMMON = {"model.representation": "gat", "optimizer.lr": 5e-3, "lr_scheduler": None, "trainer.epochs": None}


def train(storage: str, seed: int, worlds, overrides: dict) -> orchestration.Result:
    place = {"storage": storage, "seed": seed, "data.worlds": [f"rule_{n}" for n in worlds], "mlflow.enabled": False}
    with contextlib.redirect_stdout(io.StringIO()):
        return orchestration.run("graphlog", COMMON | place | overrides, local=True)


def for_steps(steps: int, validate_every: int = 0) -> dict:
    return {"trainer.steps": steps, "trainer.validate_every": f"{validate_every or steps} steps"}


def curve(result: orchestration.Result, metric: str) -> dict[int, float]:
    points = pq.read_table(f"{result.folder}/metrics.parquet", filters=[("metric", "=", metric)]).sort_by("step")
    return dict(zip(points["step"].to_pylist(), points["value"].to_pylist(), strict=True))


def show(name: str, rows: list) -> None:
    """Each column's mean and standard deviation."""
    cells = (f"{column.mean():.2f} ± {column.std(ddof=len(rows) > 1):.2f}" for column in np.array(rows).T)
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def by_the_ends(world: str) -> float:
    """A table from a chain's first and last relation to its commonest answer, which has to be told the path."""
    splits, table = generate(world, Generation()).splits, defaultdict(Counter)

    def ends(question: dict) -> tuple[str, str]:
        chain = question["descriptor"].split(",")
        return chain[0], chain[-1]

    for question in splits["train"]:
        table[ends(question)][question["query"][2]] += 1
    guesses = {key: answers.most_common(1)[0][0] for key, answers in table.items()}
    return np.mean([guesses.get(ends(question)) == question["query"][2] for question in splits["test"]])


def shipped(storage: str, seeds: range) -> None:
    print("| | seconds | test accuracy | worst world | majority | by the ends |")
    rows, worlds = [], [f"rule_{number}" for number in range(5)]
    for seed in seeds:
        command = [sys.executable, "-m", "orchestration", "run", "graphlog", f"seed={seed}", "--json"]
        with tempfile.TemporaryDirectory() as folder:
            started = time.monotonic()
            output = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout
            seconds = time.monotonic() - started
        metrics = orchestration.Result.model_validate_json(output).best.metrics
        worst = min(metrics[f"test/{world}/accuracy"] for world in worlds)
        guessed = np.mean(list(map(by_the_ends, worlds)))
        rows.append([seconds, metrics["test/accuracy"], worst, metrics["test/majority"], guessed])
    show("orchestrate run graphlog", rows)
    if any(seconds > 600 or accuracy < 0.6 for seconds, accuracy, *_ in rows):
        sys.exit("The target is 0.6 within 600 seconds.")


def networks(storage: str, seeds: range) -> None:
    print("| network | test accuracy |")
    pairs = itertools.product(("param", "gcn", "gat"), ("egat", "rgcn"), ["marked"])
    for parts in [*pairs, ("gat", "egat", "random")]:
        model = dict(zip(("model.representation", "model.composition", "model.nodes"), parts, strict=True))
        results = [train(storage, seed, [0], model | for_steps(600, 200)) for seed in seeds]
        show(", ".join(parts), [[result.best.metrics["test/accuracy"]] for result in results])


def forgetting(storage: str, seeds: range) -> None:
    print("| per world | current world | past worlds | forgetting |")
    worlds, turn = range(0, 50, 10), 400
    for per_world in SHARING:
        rows = []
        for seed in seeds:
            tasks = {"order": "sequence", "turn": f"{turn} steps"}
            overrides = {"model.per_world": per_world, "tasks": tasks, "trainer.validate_every": f"{turn} steps"}
            result = train(storage, seed, worlds, overrides)
            matrix = np.array([list(curve(result, f"val/rule_{n}/accuracy").values()) for n in worlds]).T
            past = np.mean([matrix[n, :n].mean() for n in range(1, len(worlds))])
            rows.append([matrix.diagonal().mean(), past, curve(result, "val/forgetting")[turn * len(worlds)]])
        show(per_world, rows)


def adaptation(storage: str, seeds: range) -> None:
    print(f"| start | {' | '.join(map(str, UPDATES))} |")

    def adapted(seed: int, overrides: dict) -> np.ndarray:
        briefly = for_steps(max(UPDATES), 5) | {"trainer.validate_first": True}
        curves = [curve(train(storage, seed, [world], briefly | overrides), "val/accuracy") for world in (54, 55, 56)]
        return np.mean([[own[step] for step in UPDATES] for own in curves], 0)

    show("from scratch", [adapted(seed, {}) for seed in seeds])
    for per_world in SHARING:
        model, rows = {"model.per_world": per_world}, []
        for seed in seeds:
            source = train(storage, seed, range(10, 51, 10), model | for_steps(2000))
            frozen = None if per_world == "nothing" else "shared"
            rows.append(adapted(seed, model | {"trainer.pretrained": source.folder, "tasks.freeze": frozen}))
        show(f"multitask, {per_world} per world", rows)


def main() -> None:
    parts = {part.__name__: part for part in (shipped, networks, forgetting, adaptation)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--storage")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts or parts:
            parts[name](arguments.storage or scratch, range(arguments.seeds))


if __name__ == "__main__":
    main()
