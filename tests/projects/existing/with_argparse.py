"""Knows nothing of orchestration."""

import argparse
import os
import subprocess
import sys
import time

parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float, default=1.0)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--label", default="")
parser.add_argument("--helper", help="starts a process that outlives this one, and writes its id here")
args = parser.parse_args()

print("label:", repr(args.label))
print("earlier trial:", os.environ.get("TRAINED"), file=sys.stderr)
os.environ["TRAINED"] = "yes"
if args.helper:
    with open(args.helper, "w") as file:
        print(subprocess.Popen(["sleep", "1000"]).pid, file=file)
if args.label == "raise":
    raise ValueError("no such layer")
for epoch in range(1, args.epochs + 1):
    print(f"Epoch {epoch}/{args.epochs}: val_loss={args.x / epoch}, took 0:01")
    time.sleep(1000 if args.label == "hang" or (args.helper and args.x > 1) else 0)
