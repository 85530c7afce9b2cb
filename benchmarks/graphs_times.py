"""Times whole commands for `graphs` and `graphlog`, on a small and a ten times larger input, beside plain scripts.

python benchmarks/graphs_times.py [graphs] [graphlog]

A sweep is four learning rates. The plain side is graphs_plain.py, which trains them one after another.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from graphs_memory import write_graph
from measuring import measure

from trainables.graphlog.generation import write_worlds
from trainables.graphlog.settings import Generation

PLAIN = str(Path(__file__).resolve().with_name("graphs_plain.py"))
RATES = [1e-2, 5e-3, 2e-3, 1e-3]


def graphs(folder: str, scale: int) -> tuple[str, dict, int, str]:
    """Writes the input, and gives its size, the settings of `data`, the epochs, and the file to predict."""
    write_graph(f"{folder}/graph.npz", 3000 * scale)
    return f"{3000 * scale:,} nodes", {"path": "graph.npz"}, 20, "graph.npz"


def graphlog(folder: str, scale: int) -> tuple[str, dict, int, str]:
    write_worlds(f"{folder}/worlds", ["rule_0"], Generation(train=500 * scale, valid=50 * scale, test=100 * scale))
    return f"{500 * scale:,} questions", {"path": "worlds"}, 1, "worlds/train/rule_0/test.jsonl"


def rows(write, scale: int, folder: str) -> Iterator[str]:
    name, (size, data, epochs, new) = write.__name__, write(folder, scale)
    work = {"trainable": name, "data": data, "optimizer": {"lr": RATES[0]}, "trainer": {"epochs": epochs}}
    Path(folder, "run.json").write_text(json.dumps(work))
    search = {"algorithm": "grid", "space": {"optimizer.lr": RATES}}
    Path(folder, "sweep.json").write_text(json.dumps(work | {"search": search}))

    def ours(*arguments):
        return measure("-m", "orchestration", *arguments, cwd=folder)

    def row(command, measured, plain):
        ratio = measured.seconds / plain.seconds
        return f"| `{name}` | {size} | `{command}` | {measured.seconds:.1f} s | {plain.seconds:.1f} s | {ratio:.2f} |"

    def plain(*arguments):
        return measure(PLAIN, name, *map(str, arguments), cwd=folder)

    one_run, trained = plain("train", epochs, RATES[0]), ours("run", "run.json", "--local", "--json")
    yield row("run --local", trained, one_run)
    yield row("run", ours("run", "run.json", "--fresh"), one_run)
    yield row("sweep", ours("sweep", "sweep.json"), plain("train", epochs, *RATES))
    model = json.loads(trained.printed)["folder"]
    yield row("predict", ours("predict", model, "--data", new, "--out", "ours.parquet"), plain("predict"))


def main() -> None:
    workloads = {write.__name__: write for write in (graphs, graphlog)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", choices=workloads)
    names = parser.parse_args().workloads or workloads
    print("| workload | input | command | ours | plain | ours / plain |\n|---|---|---|---|---|---|")
    for name in names:
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as folder:
                for line in rows(workloads[name], scale, folder):
                    print(line, flush=True)


if __name__ == "__main__":
    main()
