"""Steps per second on `balance`: a plain loop that acts and learns in turn, beside ours."""

import tempfile
import time
from types import SimpleNamespace

import pyarrow.parquet as pq
import torch

import orchestration
from search_spaces.balance import Balance

STEPS, SETTLED = 600, 200  # by then every episode has its full length


def plain():
    torch.set_num_threads(1)
    trainable = Balance()
    [states], model = trainable.data(None).tensors, trainable.model(Balance.Model(), None)
    optimizer, actor = torch.optim.Adam(model.parameters(), 5e-3, fused=True), SimpleNamespace(log=dict)
    for step in range(STEPS):
        if step == SETTLED:
            began = time.monotonic()
        with torch.no_grad():
            experience = trainable.act(model, [states[torch.randint(len(states), (32,))]], actor)
        optimizer.zero_grad()
        trainable.loss(model, experience).backward()
        optimizer.step()
    return (STEPS - SETTLED) / (time.monotonic() - began)


def ours(overrides, local=False):
    with tempfile.TemporaryDirectory() as storage:
        settings = {"storage": storage, "trainer.steps": STEPS, "trainer.validate_every": f"{SETTLED} steps"}
        result = orchestration.run("balance", settings | overrides, local=local)
        points = pq.read_table(f"{result.folder}/metrics.parquet").to_pandas()
    times = points[points.metric == "train/loss"].set_index("step").time
    return (STEPS - SETTLED) / (times[STEPS] - times[SETTLED])


if __name__ == "__main__":
    rates = {
        "plain loop": plain(),
        "--local": ours({}, local=True),
        "Ray, 2 actors": ours({}),
        "Ray, 2 actors, on-policy": ours({"actors.max_lag": 0}),
    }
    print(*(f"{side}: {rate:.0f} steps a second" for side, rate in rates.items()), sep="\n")
