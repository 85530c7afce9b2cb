"""Time, peak memory and accuracy on a large random graph, with sampled neighbours and in full batches.

python benchmarks/graphs_memory.py [--nodes 1000000] [--networks gcn gat] [--width 64] [--sides sampled] [--steps N]

Each figure is for a whole `orchestrate run --local` or `orchestrate predict`, on one thread.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
from measuring import measure

CLASSES, FEATURES = 8, 32


def write_graph(path: str, nodes: int) -> None:
    """Ten edges for each node, of which 70% stay in its class. A few nodes are hubs. Features alone say little."""
    generator, edges = np.random.default_rng(0), 10 * nodes
    y, sources = np.arange(nodes) % CLASSES, generator.integers(0, nodes, edges)
    classes = np.where(generator.random(edges) < 0.7, y[sources], generator.integers(0, CLASSES, edges))
    targets = (generator.random(edges) ** 3 * (nodes // CLASSES)).astype(np.int64) * CLASSES + classes
    centres = 0.1 * generator.standard_normal((CLASSES, FEATURES), np.float32)
    x = centres[y] + generator.standard_normal((nodes, FEATURES), np.float32)
    np.savez(path, x=x, y=y, edge_index=np.stack([sources, targets]))


def compare(folder: str, network: str, side: str, width: int, steps: int | None) -> str:
    work = {"trainable": "graphs", "data": {"path": "graph.npz", "sample_neighbours": side == "sampled"}}
    work |= {"model": {"network": network, "hidden": [width]}, "mlflow": {"enabled": False}}
    Path(folder, "work.json").write_text(json.dumps(work | {"trainer": {"steps": steps} if steps else {"epochs": 1}}))
    trained = measure("-m", "orchestration", "run", "work.json", "--local", "--json", cwd=folder)
    result = json.loads(trained.printed)
    command = ["predict", result["folder"], "--data", "graph.npz", "--out", "new.parquet", "--overwrite"]
    predicted = measure("-m", "orchestration", *command, cwd=folder)
    return f"| {network} | {side} | {trained} | {result['best']['metrics']['val/accuracy']:.3f} | {predicted} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--networks", nargs="+", default=["gcn"])
    parser.add_argument("--sides", nargs="+", choices=["sampled", "full"], default=["sampled", "full"])
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--steps", type=int, help="by default, one epoch")
    arguments = parser.parse_args()
    print("| network | training | run | val/accuracy | predict |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        write_graph(f"{folder}/graph.npz", arguments.nodes)
        for network, side in itertools.product(arguments.networks, arguments.sides):
            print(compare(folder, network, side, arguments.width, arguments.steps), flush=True)


if __name__ == "__main__":
    main()
