"""The network and the training that a file leaves open. The numbers come from `benchmarks/public_tables.py`."""

import math
from typing import Any

import numpy as np

from orchestration import Experiment, Splits
from trainables.tabular.settings import KEYS_OF, NetworkSettings

_FEW_ROWS, _MANY_ROWS = 500, 2500
# For few and for many training rows. A small table is soon learnt by heart, and so is trained more gently.
_BY_SIZE = {"optimizer.lr": (5e-3, 1.5e-2), "optimizer.weight_decay": (0.3, 0.03), "model.dropout": (0.25, 0.1)}
_ROWS_FOR_FEWER_MEMBERS = 10_000  # there, members take longer and add less
_EPOCHS, _FEWEST_EPOCHS = 80, 10
_FEWEST_STEPS, _USUAL_STEPS = 400, 2000
_VALIDATIONS, _PATIENCE = 20, 12

SEARCH_SPACE = {
    "optimizer.lr": {"loguniform": [1e-3, 5e-2]},
    "optimizer.weight_decay": {"loguniform": [1e-3, 1.0]},
    "model.dropout": {"uniform": [0.0, 0.5]},
}


def for_network(model: NetworkSettings, may_be_ensemble: bool) -> dict[str, Any]:
    is_mlp = model.model_fields_set & set(KEYS_OF["mlp"]) or not may_be_ensemble
    return {"model.network": "mlp" if is_mlp else "ensemble"}


def for_training(data: Splits, experiment: Experiment) -> dict[str, Any]:
    """Only for the ensemble. An MLP is trained as any other trainable is."""
    searched = set(experiment.search.space) if experiment.search else set()
    has_mlp_keys = searched & {f"model.{key}" for key in KEYS_OF["mlp"]}
    if getattr(experiment.model, "network", None) != "ensemble" or has_mlp_keys:
        return {}
    rows, trainer = len(data.train), experiment.trainer
    batch_size = int(np.clip(2 ** round(math.log2(2 * math.sqrt(rows))), 32, 512 if rows > 10**5 else 256))
    defaults: dict[str, Any] = {key: _between(*ends, rows) for key, ends in _BY_SIZE.items()}
    if "classes" not in data.info:  # dropout's noise stays in a prediction of numbers
        defaults["model.dropout"] /= 2
    if rows > _ROWS_FOR_FEWER_MEMBERS and not searched & {"variant", "model.network"}:
        defaults["model.members"] = 4
    defaults |= {"optimizer.betas": [0.9, 0.95], "trainer.batch_size": batch_size}
    defaults |= {"lr_scheduler": {"name": "cosine", "warmup": 0.3}}
    if experiment.optimizer.name.lower() != "adamw" or searched & {"optimizer", "optimizer.name"}:
        defaults = {key: value for key, value in defaults.items() if not key.startswith("optimizer.")}
    if any(key.startswith("lr_scheduler") for key in searched):
        del defaults["lr_scheduler"]
    if trainer.epochs or "trainer.epochs" in searched or experiment.curriculum or experiment.tasks.order == "sequence":
        return defaults

    per_epoch = math.ceil(rows / (trainer.batch_size if "batch_size" in trainer.model_fields_set else batch_size))
    steps = max(_FEWEST_STEPS, min(_USUAL_STEPS, _EPOCHS * per_epoch), _FEWEST_EPOCHS * per_epoch)
    tasks = 1 if isinstance(experiment.data.target, str) else len(experiment.data.target)
    every = f"{math.ceil((trainer.steps or steps * tasks) / _VALIDATIONS)} steps"
    defaults |= {"trainer.steps": steps * tasks}
    if "validate_every" not in trainer.model_fields_set:
        defaults |= {"trainer.validate_every": every, "trainer.log_every": every}
        defaults |= {"trainer.patience": _PATIENCE} if data.val is not None and tasks == 1 else {}
    return defaults


def _between(for_few: float, for_many: float, rows: int) -> float:
    """On a logarithmic scale, to two digits."""
    value = np.exp(np.interp(math.log(rows), np.log([_FEW_ROWS, _MANY_ROWS]), np.log([for_few, for_many])))
    return float(f"{value:.2g}")
