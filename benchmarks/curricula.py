"""Shared beginnings, tokens per second beside a bare loop, and streaming's memory and resume time."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow.parquet as pq
import torch
from measuring import measure

from orchestration.backends.ray.cluster import KEEP_FREED_MEMORY
from trainables.language_model import LanguageModel
from trainables.language_model.networks import Gpt, NetworkSettings

WINDOW, WINDOWS = 40, 7


class Skimmer(LanguageModel):
    """Takes every batch, but learns from a corner of it, so that gigabytes pass in seconds."""

    def loss(self, model, batch):
        return super().loss(model, [batch[0][:2, :9]])


def orchestrate(verb, settings, scratch, *flags):
    """Returns the summary, the seconds and the peak memory in MB."""
    file = Path(scratch, "experiment.yaml")
    file.write_text(json.dumps({"trainable": "language_model", "storage": f"{scratch}/runs"} | settings))
    environment = os.environ | {"XDG_CACHE_HOME": f"{scratch}/cache"}
    done = measure("-m", "orchestration", verb, file, "--fresh", "--json", *flags, env=environment)
    return json.loads(done.printed), done.seconds, done.megabytes


def points(summary):
    table = pq.read_table(f"{summary['folder']}/metrics.parquet").to_pylist()
    return {(point["trial"], point["step"], point["metric"]): point["value"] for point in table}


def sharing(books, scratch):
    settings = {
        "data": {"path": books, "sequence_length": 64, "held_out_tokens": 4000},
        "sources": {name: {"files": f"{name}.txt"} for name in ("grimm", "austen")},
        "curriculum": [{"duration": "400 steps", "data": "grimm"}, {"duration": "100 steps", "data": "austen"}],
        "model": {"width": 64, "layers": 2, "heads": 2},
        "optimizer": {"lr": 5e-3},
        "trainer": {"batch_size": 16, "validate_every": "100 steps"},
    }
    space = {
        "curriculum.1.data.grimm": [0, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1],
        "curriculum.1.lr": [5e-4, 1e-3, 2e-3, 4e-3],
    }
    (shared, on, _), (alone, off, _) = (
        orchestrate("sweep", settings | {"search": {"space": space, "share": share}}, scratch)
        for share in (True, False)
    )
    first, second = (
        {key: value for key, value in points(one).items() if "second" not in key[2]} for one in (shared, alone)
    )
    print(f"32 trials: {on:.1f} s shared, {off:.1f} s alone, {off / on:.2f} times; identical: {first == second}")


def bare(books, model, length, batch_size):
    tokens = torch.frombuffer(bytearray(Path(books, "darwin.txt").read_bytes()), dtype=torch.uint8).long()
    sequences, network = tokens.unfold(0, length + 1, length), Gpt(NetworkSettings(**model), 257)
    optimizer, rates = torch.optim.AdamW(network.parameters(), fused=True), []
    for _ in range(WINDOWS):
        began = time.perf_counter()
        for rows in torch.randint(len(sequences), (WINDOW, batch_size)):
            batch = sequences[rows]
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(network(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
            optimizer.step()
        rates.append(WINDOW * batch_size * length / (time.perf_counter() - began))
    return statistics.median(rates)


def speed(books, scratch):
    """Both sides have one thread, and the allocator settings that our workers get."""
    for model, length, size in [
        ({"width": 96, "layers": 2, "heads": 3}, 64, 16),
        ({"width": 128, "layers": 4}, 128, 4),
    ]:
        trainer = {"batch_size": size, "steps": WINDOW * WINDOWS, "log_every": f"{WINDOW} steps", "val_batches": 1}
        data = {"path": books, "files": "darwin.txt", "sequence_length": length}
        program = f"import curricula; print(curricula.bare({books!r}, {model}, {length}, {size}))"
        environment = os.environ | KEEP_FREED_MEMORY | {"OMP_NUM_THREADS": "1"}
        ours, theirs = [], []
        for _ in range(2):
            logged = points(orchestrate("run", {"data": data, "model": model, "trainer": trainer}, scratch)[0])
            ours.append(statistics.median(value for key, value in logged.items() if key[2].endswith("per_second")))
            theirs.append(
                float(
                    subprocess.check_output([sys.executable, "-c", program], cwd=Path(__file__).parent, env=environment)
                )
            )
        shown = [", ".join(f"{rate:,.0f}" for rate in side) for side in (ours, theirs)]
        print(f"{model}: ours {shown[0]} tokens/s; bare {shown[1]}; {sum(ours) / sum(theirs) - 1:+.1%}")


def streaming(books, scratch):
    text = b"".join(path.read_bytes() for path in sorted(Path(books).glob("*.txt")))
    for gigabytes in (0.5, 5):
        with open(corpus := f"{scratch}/corpus.txt", "wb") as file:
            file.writelines([text] * round(gigabytes * 1e9 / len(text)))
        time.sleep(3)  # a file's fingerprint is remembered only once it has settled
        settings = {
            "trainable": f"{Path(__file__).absolute()}:Skimmer",
            "data": {"path": corpus, "sequence_length": 1024},
            "model": {"width": 16, "layers": 1, "heads": 2},
            "trainer": {"batch_size": 1024, "epochs": 1},
            "mlflow": {"enabled": False},
        }
        summary, seconds, memory = orchestrate("run", settings, scratch, "--local")
        print(f"{gigabytes} GB: one epoch in {seconds:.1f} s, fingerprint and count included; peak {memory:.0f} MB")

    state = torch.load(summary["best"]["checkpoint"])
    for share in (0.1, 0.9, 0.1, 0.9):
        state["progress"]["step"] = step = round(share * summary["best"]["step"])
        torch.save(state, f"{scratch}/moved.pt")
        settings["trainer"] |= {"resume_from": f"{scratch}/moved.pt", "steps": step + 5}
        print(f"resume at {share:.0%}, and 5 steps: {orchestrate('run', settings, scratch, '--local')[1]:.1f} s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sharing, speed, streaming)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("books", help="a folder with grimm.txt, austen.txt and darwin.txt")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](os.path.abspath(options.books), folder)
