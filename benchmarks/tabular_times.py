"""Whole `tabular` commands, beside a plain PyTorch script that trains the same network for the same steps."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from measuring import measure

RATES = [0.003, 0.006, 0.012, 0.024]
FEWER_STEPS = 400  # in the sweeps


def write_table(rows):
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(3)
    frame = pd.DataFrame(random.normal(size=(rows, 12)).round(4)).add_prefix("x")
    frame["town"] = "town " + random.integers(30, size=rows).astype(str).astype(object)
    frame["label"] = (frame.x0 * frame.x1 + np.sin(3 * frame.x2) + random.normal(size=rows) > 0).astype(int)
    frame.to_csv("table.csv", index=False)


def plain(action, settings_file):
    import pandas as pd
    import torch
    from torch.nn import functional as F

    from trainables.tabular.ensemble import Ensemble
    from trainables.tabular.settings import NetworkSettings

    settings, frame = json.loads(Path(settings_file).read_text()), pd.read_csv("table.csv")
    numbers, towns = frame.filter(like="x"), frame.town.astype("category").cat
    info = {
        "numeric": {name: {"mean": 0, "scale": 1, "flags_missing": False} for name in numbers},
        "quantiles": numbers.quantile(torch.linspace(0, 1, settings["bins"] + 1).tolist()).to_dict("list"),
        "categorical": {"town": list(towns.categories)},
        "target": "label",
        "classes": [0, 1],
    }
    x, codes = torch.tensor(numbers.to_numpy("float32")), torch.tensor(towns.codes.to_numpy("int64"))[:, None] + 1
    y, trainer = torch.tensor(frame.label.to_numpy()), settings["trainer"]
    if action == "predict":
        model = Ensemble(NetworkSettings(**settings["model"]), info).eval()
        model.load_state_dict(torch.load("best.pt"))
        with torch.no_grad():
            chances = torch.cat([model(*batch).exp() for batch in zip(x.split(4096), codes.split(4096), strict=True)])
        frame[["label"]].assign(prediction=chances.argmax(1), probability=chances[:, 1]).to_parquet("plain.parquet")
        return

    train, val = torch.randperm(len(y)).split(len(y) * 4 // 5)
    steps, rates = (FEWER_STEPS, RATES) if action == "sweep" else (settings["steps"], [settings["optimizer"]["lr"]])
    best = float("inf")
    for rate in rates:
        model = Ensemble(NetworkSettings(**settings["model"]), info)
        optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for step in range(1, steps + 1):
            rows = train[torch.randint(len(train), [trainer["batch_size"]])]
            outputs = model(x[rows], codes[rows])
            optimizer.zero_grad()
            F.cross_entropy(outputs.flatten(0, 1), y[rows].repeat(len(outputs))).backward()
            optimizer.step()
            schedule.step()
            if step % (steps // 20 if action == "sweep" else trainer["steps"] // 20) == 0:
                with torch.no_grad():
                    loss = F.cross_entropy(model.eval()(x[val], codes[val]), y[val])
                if loss < best:
                    best = loss
                    torch.save(model.state_dict(), "best.pt")
                model.train()


def timings(rows):
    import pandas as pd
    import torch

    write_table(rows)
    Path("e.yaml").write_text("trainable: tabular\ndata: {path: table.csv, target: label}\n")
    ours = {"run": measure("-m", "orchestration", "run", "e.yaml", "--json")}
    result = json.loads(ours["run"].printed)
    state, steps = torch.load(result["best"]["checkpoint"]), pd.read_parquet(f"{result['folder']}/trials.parquet").steps
    facts = {"bins": len(state["info"]["quantiles"]["x0"]) - 1, "steps": int(steps[0])}  # it may have stopped early
    Path("settings.json").write_text(json.dumps(state["settings"] | facts))
    ours["predict"] = measure("-m", "orchestration", "predict", "e", "--data", "table.csv", "--out", "ours.parquet")
    search = f"search={json.dumps({'space': {'optimizer.lr': RATES}})}"
    ours["sweep"] = measure("-m", "orchestration", "sweep", "e.yaml", search, f"trainer.steps={FEWER_STEPS}")
    for action, measured in ours.items():
        peer = measure(Path(__file__).resolve(), action, "settings.json")
        print(f"| `{action}` | {rows:,} | {measured.seconds:.1f} s | {peer.seconds:.1f} s |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        plain(*sys.argv[1:])
    else:
        print("| command | rows | `orchestrate` | plain script |\n|---|---|---|---|")
        for rows in (5_000, 50_000):
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                timings(rows)
