"""`predict` on a table and on one ten times larger, beside a plain script that holds it all in memory."""

import argparse
import os
import tempfile
from pathlib import Path

from measuring import measure

PLAIN = """
import sys, pandas, torch
torch.set_num_threads(1)
state, table = torch.load(sys.argv[1]), pandas.read_csv(sys.argv[2], engine="pyarrow")
fits, weights = state["info"]["numeric"], list(state["model"].values())
means, scales = ([fit[part] for fit in fits.values()] for part in ("mean", "scale"))
values = torch.tensor(((table[list(fits)] - means) / scales).values).float()
def network(part):
    for index in range(0, len(weights), 2):
        part = torch.nn.functional.linear(part.relu() if index else part, *weights[index : index + 2])
    return part.softmax(1)
chances = torch.cat([network(part) for part in values.split(4096)]).numpy()
table[["class"]].assign(prediction=chances.argmax(1), no=chances[:, 0], yes=chances[:, 1]).to_parquet("plain.parquet")
"""


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--htru2", required=True, type=os.path.abspath)
    path = parser.parse_args().htru2
    header, *rows = Path(path).read_text("utf-8-sig").splitlines()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        measure("-m", "orchestration", "run", "htru2", f"data.path={path}", "trainer.epochs=1", "--local")
        checkpoint = max(Path().rglob("*.pt"))
        for copies in (50, 500):
            with open("new.csv", "w") as file:
                file.writelines([header + "\n", *["\n".join(rows) + "\n"] * copies])
            ours = measure("-m", "orchestration", "predict", "htru2", "--data", "new.csv", "--out", f"{copies}.parquet")
            print(f"{copies * len(rows):,} rows: ours {ours}; plain {measure('-c', PLAIN, checkpoint, 'new.csv')}")
        for command in (["evaluate"], ["export"], ["export", "--format", "onnx"], ["report"]):
            print(*command, measure("-m", "orchestration", *command, "htru2"))
