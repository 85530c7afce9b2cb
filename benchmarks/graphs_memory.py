"""Peak memory and time for random graphs of growing size, in a whole `orchestrate run --local`.

python benchmarks/graphs_memory.py [--edges 1000 1000000 ...] [--networks gcn gat]

A graph has a node for every ten edges, 32 features and 8 classes. Its edges are used in both directions.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from measuring import Measured, measure


def train(edges: int, network: str, epochs: int) -> Measured:
    generator, nodes = np.random.default_rng(0), edges // 10
    graph = {"x": generator.random((nodes, 32), np.float32), "y": generator.integers(0, 8, nodes)}
    work = {"trainable": "graphs", "data": {"path": "graph.npz"}, "model": {"network": network, "hidden": [64]}}
    work |= {"trainer": {"epochs": epochs}, "mlflow": {"enabled": False}}
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/graph.npz", edge_index=generator.integers(0, nodes, (2, edges)), **graph)
        Path(folder, "work.json").write_text(json.dumps(work))
        return measure("-m", "orchestration", "run", "work.json", "--local", cwd=folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=int, nargs="+", default=[1000, 500_000, 1_000_000, 2_000_000, 4_000_000])
    parser.add_argument("--networks", nargs="+", default=["gcn"])
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    for network in arguments.networks:
        for edges in arguments.edges:
            print(f"{network:6} {edges:>10,} edges: {train(edges, network, arguments.epochs)}", flush=True)


if __name__ == "__main__":
    main()
