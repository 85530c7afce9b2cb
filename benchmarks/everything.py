"""Every command and workload, from the shell and from Python, on made-up data and on ten times as much."""

import argparse
import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
from measuring import measure

import orchestration

RANDOM = np.random.default_rng(7)


def tabular(scale):
    frame = pd.DataFrame(RANDOM.normal(size=(40_000 * scale, 23)).round(4)).add_prefix("x")
    frame["town"] = "town " + RANDOM.integers(30, size=len(frame)).astype(str).astype(object)
    frame.assign(label=(frame.x0 * frame.x1 > 0).astype(int)).to_csv("table.csv", index=False)
    data = {"path": "table.csv", "target": "label"}
    return {"trainable": "tabular", "data": data, "model": {"network": "mlp"}}, "table.csv"


def graphs(scale):
    nodes = 5_000 * scale
    x = RANDOM.normal(size=(nodes, 40)).astype(np.float32)
    np.savez("graph.npz", x=x, y=x[:, :5].argmax(1), edge_index=RANDOM.integers(nodes, size=(2, 8 * nodes)))
    return {"trainable": "graphs", "data": {"path": "graph.npz"}, "trainer": {"epochs": 20}}, "graph.npz"


def imaging(scale):
    rows = [(f"s{number}", f"{number}.nii.gz", f"{number}_mask.nii.gz") for number in range(10 * scale)]
    for _, image, mask in rows:
        voxels = RANDOM.normal(size=(30, 34, 26)).astype(np.float32)
        nibabel.Nifti1Image(voxels, np.eye(4)).to_filename(image)
        nibabel.Nifti1Image((voxels > 1).astype(np.uint8), np.eye(4)).to_filename(mask)
    pd.DataFrame(rows, columns=["SubjectID", "Channel_0", "Label"]).to_csv("scans.csv", index=False)
    settings = {"trainable": "imaging", "data": {"train": "scans.csv"}, "model": {"filters": 4, "depth": 3}}
    return settings | {"trainer": {"epochs": 1, "batch_size": 2}}, "scans.csv"


def language_model(scale):
    lines = [" ".join(map(str, row)) for row in RANDOM.integers(1000, size=(2_500 * scale, 8))]
    Path("text.txt").write_text("\n".join(lines))
    Path("prompts.txt").write_text("\n".join(lines[: 20 * scale]))
    data, model = {"path": "text.txt", "sequence_length": 48}, {"width": 32, "layers": 1, "heads": 2}
    return {"trainable": "language_model", "data": data, "model": model}, "prompts.txt"


def graphlog(scale):
    sizes = {"train": 400 * scale, "valid": 40 * scale, "test": 40 * scale}
    Path("graphs.jsonl").write_text('{"edges": [[0, 1, "R_1_+"], [1, 2, "R_2_+"]], "query": [0, 2]}\n' * 1000 * scale)
    return {"trainable": "graphlog", "data": {"worlds": 2, "generate": sizes}}, "graphs.jsonl"


def actors(scale):
    np.save("states.npy", RANDOM.normal(size=(10_000 * scale, 4)).astype(np.float32))
    code = Path(__file__).parents[1] / "search_spaces/balance.py"
    trainer = {"steps": 20 * scale, "batch_size": 24, "validate_every": "20 steps", "val_batch_size": 200}
    return {"trainable": f"{code}:Balance", "trainer": trainer}, "states.npy"


def table_qa(scale):
    row = 'which team has the most wins?,"team,wins\nReds,{}\nBlues,40"\n'
    Path("asked.csv").write_text("question,table\n" + "".join(map(row.format, range(200 * scale))))
    return {"trainable": "table_qa", "data": {"generate": 300 * scale}, "model": {"method": "mapo"}}, "asked.csv"


WORKLOADS = {make.__name__: make for make in (tabular, graphs, imaging, language_model, graphlog, actors, table_qa)}
SEARCH = {"trials": 6, "algorithm": "random", "space": {"optimizer.lr": {"loguniform": [1e-4, 1e-2]}}}


def commands(data, every):
    """The arguments for the shell, and the same as a call where there is one."""
    yield ["run", "e.yaml", "--local"], lambda: orchestration.run("e.yaml", local=True, fresh=True)
    yield ["evaluate", "e"], lambda: orchestration.evaluate("e")
    yield ["predict", "e", "--data", data, "--out", "a.parquet"], lambda: orchestration.predict("e", data, "b.parquet")
    if every:
        yield ["check", "e.yaml"], None
        yield ["run", "e.yaml", "--fresh"], lambda: orchestration.run("e.yaml", fresh=True)
        yield ["sweep", "e.yaml"], lambda: orchestration.sweep("e.yaml", fresh=True)
        yield ["export", "e"], lambda: orchestration.export("e")
        yield ["export", "e", "--format", "onnx"], lambda: orchestration.export("e", format="onnx")
        yield ["report", "e"], lambda: orchestration.report("e")
        yield ["compare", "e", "e"], lambda: orchestration.compare("e", "e")
        yield from ((words, None) for words in (["status", "e"], ["list"], ["sync", "e"], ["init"]))


def in_python(call):
    """Libraries stay imported from one call to the next, as in a notebook."""
    began = time.monotonic()
    with contextlib.redirect_stdout(io.StringIO()):
        call()
    return f"{time.monotonic() - began:.1f} s"


def timings(name, scale):
    settings, data = WORKLOADS[name](scale)
    Path("e.yaml").write_text(json.dumps({"trainer": {"epochs": 1}, "search": SEARCH} | settings))
    for words, call in commands(data, every=name == "tabular"):
        label = " ".join(word for word in words if word in (words[0], "--local", "onnx"))
        yield label, (measure("-m", "orchestration", *words), in_python(call) if call else "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    for name in parser.parse_args().workloads:
        sizes = []
        for scale in (1, 10):
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"
                sizes.append(dict(timings(name, scale)))
        for label, (shell, python) in sizes[0].items():
            large = sizes[1][label]
            print(f"| {name} | `{label}` | {shell} | {large[0]} | {python} | {large[1]} |", flush=True)
