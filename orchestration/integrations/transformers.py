"""Reports a Transformers `Trainer`'s evaluations, and resumes it from its own checkpoint."""

import functools
import inspect
import shutil
from pathlib import Path
from typing import Any

from transformers import Trainer, TrainerCallback

from orchestration.trial.current import current_trial


class TransformersCallback(TrainerCallback):
    def __init__(self, checkpoints: bool = True) -> None:
        """Without `checkpoints`, a trial can be stopped but not paused, and starts again after a kill."""
        self.checkpoints = checkpoints
        self.is_training = self.has_reported = self.is_our_save = False
        self.metrics: dict[str, Any] = {}
        self.awaits_save = False

    def on_init_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """No hook is given the Trainer, or can choose its checkpoint. So this finds it, and gives `train` a default."""
        if not (self.checkpoints and current_trial().is_active):
            return
        callers = (frame.frame.f_locals.get("self") for frame in inspect.stack(0))
        trainer: Any = next(caller for caller in callers if isinstance(caller, Trainer))
        train = trainer.train

        @functools.wraps(train)
        def resuming(resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
            ours = current_trial().checkpoint
            return train(str(ours) if ours else resume_from_checkpoint, *arguments, **keywords)

        trainer.train = resuming

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.is_training = True
        if (trial := current_trial()).is_active:
            args.output_dir = str(trial.folder)  # trials that run at once would overwrite each other's checkpoints

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.is_training = False

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if self.is_training:
            self.metrics |= logs or {}

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any) -> None:
        """An evaluation after training may be on test data, so it counts only if there was no other."""
        if not current_trial().is_active or (
            not self.is_training and (self.has_reported or current_trial().checkpoint)
        ):
            return
        self.metrics |= metrics or {}
        if not self.is_training:
            if state.global_step:  # and not before it
                self._report(state, None)
        elif self.checkpoints and args.save_strategy != "best":  # which would overrule us
            self.is_our_save |= not control.should_save
            self.awaits_save = control.should_save = True
        else:
            self._report(state, None)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self.awaits_save:
            return
        folder, is_ours = Path(args.output_dir, f"checkpoint-{state.global_step}"), self.is_our_save
        self.awaits_save = self.is_our_save = False
        try:
            self._report(state, folder if state.is_world_process_zero else None)
        finally:
            if is_ours and state.is_world_process_zero and not args.load_best_model_at_end:
                shutil.rmtree(folder)

    def _report(self, state: Any, folder: Path | None) -> None:
        metrics, self.metrics, self.has_reported = self.metrics, {}, True
        if state.is_world_process_zero or current_trial().has_several_workers:
            current_trial().report(metrics, folder)
