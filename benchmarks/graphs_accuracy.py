"""Runs the shipped graph experiments as they are, and holds their test accuracy against its target.

python benchmarks/graphs_accuracy.py --cora cora.npz --mutag FOLDER --connectomes FOLDER [--local]
"""

import argparse
import sys
import tempfile

import orchestration

TARGETS = [("cora", "run", 0.81), ("cora", "sweep", 0.84), ("mutag", "run", 0.82), ("connectomes", "run", 0.9)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("cora", "mutag", "connectomes"):
        parser.add_argument(f"--{name}")
    parser.add_argument("--local", action="store_true")
    arguments, lines, missed = parser.parse_args(), [], False
    for name, command, target in TARGETS:
        if path := getattr(arguments, name):
            with tempfile.TemporaryDirectory() as storage:
                overrides = {"data.path": path, "storage": storage}
                best = getattr(orchestration, command)(name, overrides, local=arguments.local).best
            score, (low, high) = best.metrics["test/accuracy"], best.intervals["test/accuracy"]
            lines.append(f"{command} {name}: {score:.4f} ({low:.3f} to {high:.3f}), target {target} {best.params}")
            missed |= score < target
    print(*lines, sep="\n")
    sys.exit(missed)


if __name__ == "__main__":
    main()
