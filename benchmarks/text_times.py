"""Whole commands of the text workloads, on a small and a ten times larger input, beside the scripts of text_plain.py.

    python benchmarks/text_times.py [WORKLOAD ...] [--scale 1] [--threads 2] [--cpu]

Each side trains for one epoch, validates once and saves a checkpoint; a sweep does so at four learning rates, in turn.
Ours runs with --local and without MLflow, since the plain scripts have neither Ray nor a tracker. The models have to be
in the cache (`make test-models`). The inputs are tiny, so that everything takes a few minutes; --scale multiplies them.
"""

import argparse
import contextlib
import csv
import json
import os
import random
import resource
import tempfile
from pathlib import Path

from measuring import measure
from text_plain import ANSWER_TOKENS, ENCODER, GENERATOR

from search_spaces.example_texts import docstrings
from trainables.table_qa.generation import generate

PLAIN = Path(__file__).resolve().with_name("text_plain.py")
WORKLOADS = {  # training rows of the small input, the learning rate, and the settings
    "language_model": (4, 5e-4, {"prompt": "docstring", "answer": "name", "answer_tokens": ANSWER_TOKENS}),
    "text_classifier": (12, 5e-5, {"text": "docstring", "target": "package"}),
    "table_qa": (64, 2e-3, {}),
}
MODELS = {"language_model": {"name": GENERATOR, "lora": True}, "text_classifier": {"name": ENCODER}, "table_qa": {}}
BATCH_SIZES = {"language_model": 8, "text_classifier": 16, "table_qa": 32}
MOST_WORDS = 10


def rows_for(workload, count):
    """A header, then rows."""
    if workload == "table_qa":
        rows = [
            (one["question"], "\n".join(map(",".join, table)), one["answer"])
            for table, asked in generate(count)
            for one in asked
        ]
        return [("question", "table", "answer"), *rows[:count]]
    short = [row for row in docstrings() if len(row[0].split()) <= MOST_WORDS and row[2] in ("asyncio", "email")]
    return [("docstring", "name", "package"), *random.Random(0).choices(short, k=count)]


def write_inputs(workload, size, threads):
    """As many new rows as training rows, and a quarter as many to validate on."""
    header, *rows = rows_for(workload, 2 * size + size // 4)
    for name, part in (("train", rows[:size]), ("new", rows[size : 2 * size]), ("val", rows[2 * size :])):
        with open(f"{name}.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *part])
    _, rate, columns = WORKLOADS[workload]
    experiment = {
        "name": "timed",
        "trainable": workload,
        "data": {"path": "train.csv", "val": "val.csv", **columns},
        "model": MODELS[workload],
        "optimizer": {"lr": rate},
        "trainer": {"epochs": 1, "batch_size": BATCH_SIZES[workload]},
        "search": {"space": {"optimizer.lr": (rates := [rate * factor for factor in (1, 0.5, 2, 4)])}},
        "resources": {"cpus": threads, "gpus": 0},
        "mlflow": {"enabled": False},
    }
    Path("timed.yaml").write_text(json.dumps(experiment))
    return list(map(str, rates))


def seconds(command, side, arguments):
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_CACHE": arguments.models,
        "OMP_NUM_THREADS": str(arguments.threads),
        "XDG_CACHE_HOME": os.path.abspath(side),  # so that each side makes its own warm start
    }
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    wall = measure(*command, env=environment).seconds
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before if arguments.cpu else wall


def main():
    from huggingface_hub.constants import HF_HUB_CACHE

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", choices=WORKLOADS)
    parser.add_argument("--scale", type=int, default=1)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cpu", action="store_true", help="CPU seconds, in place of wall time")
    arguments = parser.parse_args(namespace=argparse.Namespace(models=HF_HUB_CACHE))
    print("| workload | rows | `run` | plain | `predict` | plain | `sweep` | plain |\n" + "|---" * 8 + "|")
    for workload in arguments.workloads or WORKLOADS:
        for size in (WORKLOADS[workload][0] * arguments.scale * factor for factor in (1, 10)):
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                rates, cells = write_inputs(workload, size, arguments.threads), []
                for ours, plain in (
                    (["run", "timed.yaml", "--local"], rates[:1]),
                    (["predict", "timed", "--data", "new.csv", "--out", "ours.csv"], []),
                    (["sweep", "timed.yaml", "--local"], rates),
                ):
                    cells.append(seconds(["-m", "orchestration", *ours], "ours", arguments))
                    cells.append(seconds([PLAIN, workload, *plain], "plain", arguments))
            print(f"| `{workload}` | {size} |" + "".join(f" {cell:.1f} s |" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
