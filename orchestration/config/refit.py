"""The settings of a refit: the winner's, without all that needs validation data."""

from typing import Any

from orchestration.config import keys


def refit_settings(winner: dict[str, Any], share: float) -> dict[str, Any]:
    """`share` is the part of its steps after which the winner was at its best. The refit ends there."""
    changes = {"refit_share": share, "objective": "train/loss", "trainer.patience": None, "inference": None}
    return keys.with_values(winner, changes)
