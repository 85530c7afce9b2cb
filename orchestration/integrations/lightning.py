"""Reports a Lightning `Trainer`'s logged metrics after each validation, and resumes it from its own checkpoint."""

import sys
import tempfile
from typing import TYPE_CHECKING, Any

from orchestration.data import randomness
from orchestration.trial.current import current_trial

# Lightning has two names, and a Trainer refuses a callback from the other one.
if not TYPE_CHECKING and "pytorch_lightning" in sys.modules and "lightning.pytorch" not in sys.modules:
    from pytorch_lightning.callbacks import Callback, Checkpoint
else:
    from lightning.pytorch.callbacks import Callback, Checkpoint

_FILE = "checkpoint.ckpt"


class LightningCallback(Callback):
    def __init__(self, checkpoints: bool = True) -> None:
        """Without `checkpoints`, a trial can be stopped but not paused, and starts again after a kill."""
        self.reporter = _Reporter(checkpoints)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Trials that run at once would overwrite each other's checkpoints, and could load another's as their best."""
        for saver in trainer.checkpoint_callbacks if (trial := current_trial()).is_active else ():
            saver.dirpath = str(trial.folder / "checkpoints")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if not current_trial().is_active:
            return
        trainer.callbacks = [*(other for other in trainer.callbacks if other is not self.reporter), self.reporter]
        self.reporter.resume(trainer)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.callbacks = [other for other in trainer.callbacks if other is not self.reporter]

    def on_test_end(self, trainer: Any, pl_module: Any) -> None:
        """A test step may log the objective's name, which mustn't count as a validation."""
        logged = trainer.callback_metrics.items()
        _report(trainer, {name if name.startswith("test") else f"test/{name}": value for name, value in logged})


class _Reporter(Checkpoint):
    """As the last `Checkpoint`, it is called after `ModelCheckpoint` and `EarlyStopping` have seen a validation."""

    def __init__(self, checkpoints: bool) -> None:
        self.checkpoints = checkpoints
        self.is_due = False
        self.state: dict[str, Any] = {}  # what Lightning itself doesn't save

    def resume(self, trainer: Any) -> None:
        if not (self.checkpoints and (folder := current_trial().checkpoint)):
            return
        # `fit` has read its `ckpt_path` before any callback runs. It restores the optimizers right after this hook.
        trainer._checkpoint_connector._restore_modules_and_callbacks(str(folder / _FILE))
        trainer.should_stop = self.state["should_stop"]
        if trainer.world_size == 1:
            randomness.restore(self.state["random"], trainer.strategy.root_device)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        # A checkpoint from the very end of an epoch resumes exactly.
        self.is_due = bool(trainer.is_last_batch)
        if not self.is_due:
            self._save_and_report(trainer)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self.is_due or not trainer.enable_validation:
            self.is_due = False
            self._save_and_report(trainer)

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict

    def _save_and_report(self, trainer: Any) -> None:
        with tempfile.TemporaryDirectory(prefix="orchestration-") as folder:
            if self.checkpoints:
                random = randomness.capture(trainer.strategy.root_device)
                self.state = {"random": random, "should_stop": trainer.should_stop}
                trainer.save_checkpoint(f"{folder}/{_FILE}", weights_only=False)
                self.state = {}  # or the user's own checkpoints would hold it too
            _report(trainer, trainer.callback_metrics, folder if self.checkpoints else None)


def _report(trainer: Any, metrics: dict[str, Any], checkpoint: str | None = None) -> None:
    if trainer.is_global_zero or current_trial().has_several_workers:
        current_trial().report(metrics, checkpoint)
