"""Makes a run's state into files, holding up training for no longer than a copy takes."""

import copy
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from torch.utils.serialization import config as serialization_config

from orchestration import devices
from orchestration.data import files
from orchestration.data.transfer import tensors_in
from orchestration.ranks import Ranks
from orchestration.training.checkpointing import checkpoints, frozen_file, shards
from orchestration.training.checkpointing.checksums import add_checksums
from orchestration.training.checkpointing.snapshots import Snapshot
from orchestration.training.model.tensors import for_saving
from orchestration.training.run import Run
from orchestration.trial.messages import beside
from orchestration.trial.session import Files

_FEWEST_BYTES_FOR_A_SNAPSHOT = 2**22  # below this, encoding is as quick as copying
_MOST_BYTES_IN_A_SNAPSHOT = 2**31  # it takes pinned memory
_MOST_BYTES_IN_A_COPY = 2**28


class CheckpointWriter:
    """Every rank has one and calls it alike."""

    def __init__(self, folder: str, ranks: Ranks) -> None:
        self.folder, self.ranks = folder, ranks
        self.background = ThreadPoolExecutor(1)

    def files_for(self, run: Run, name: str, state: dict[str, Any], is_whole: bool) -> tuple[Files, list[str]]:
        """What the first rank's session is to store or wait for, and the side files that the checkpoint needs."""
        if run.sharded:
            return self._sharded(name, state)
        if self.ranks.rank:
            return {}, []
        if not (frozen := run.frozen.unchanged(run.core)):
            return self._file(name, state), []
        if is_whole:
            return self._file(name, _readable(state, frozen)), []
        side_file = frozen_file.name_for(frozen)
        with files.storage_errors():
            if not files.exists(location := files.join(self.folder, beside(name, side_file))):
                weights = {digest: for_saving(state["model"][key]) for key, digest in frozen.items()}
                self._draft(location, {"weights": weights})()
        return self._file(name, frozen_file.without_frozen(state, frozen)), [side_file]

    def close(self) -> None:
        self.background.shutdown()

    def _file(self, name: str, state: dict[str, Any]) -> Files:
        size = sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(state))
        if self.ranks.device != devices.CPU and _FEWEST_BYTES_FOR_A_SNAPSHOT < size < _MOST_BYTES_IN_A_SNAPSHOT:
            return {name: Snapshot(state, self.ranks.device)}
        if size < _MOST_BYTES_IN_A_COPY:
            return {name: checkpoints.encode(state)}
        return {name: self.background.submit(self._draft(files.join(self.folder, name), state))}

    def _sharded(self, name: str, state: dict[str, Any]) -> tuple[Files, list[str]]:
        # An attempt that was cut short may have left shards of the same step.
        stem = f"{files.name_of(name).removesuffix('.pt')}-{self.ranks.from_first(uuid.uuid4().hex[:8])}"
        names = [f"{stem}-shard-{rank}.pt" for rank in range(self.ranks.size)]
        state, shard = shards.split(state, names)
        own = beside(name, names[self.ranks.rank])
        all_stored = self.background.submit(self._on_all_ranks, self._draft(files.join(self.folder, own), shard))
        return {} if self.ranks.rank else {own: all_stored, name: checkpoints.encode(state)}, names

    def _on_all_ranks(self, publish: Callable[[], None]) -> None:
        problem = None
        try:
            publish()
        except OSError as error:
            problem = str(error)
        for reported in filter(None, self.ranks.gather_in_background(problem)):
            raise OSError(reported)

    def _draft(self, location: str, state: dict[str, Any]) -> Callable[[], None]:
        """Copies the state into the system's file cache, which takes none of this process's memory.

        What it returns does the slow part: it adds the checksums, and waits for the disk or the upload.
        """
        with files.storage_errors(), ExitStack() as stack:
            file = stack.enter_context(files.drafting(location))
            with serialization_config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
                checkpoints.save(state, file)
            draft = stack.pop_all()

        def publish() -> None:
            with draft:
                add_checksums(file)

        return publish


def _readable(state: dict[str, Any], frozen: dict[str, str]) -> dict[str, Any]:
    weights = copy.copy(state["model"])
    views = {digest: for_saving(weights[key]) for key, digest in frozen.items()}
    weights.update({key: views[digest] for key, digest in frozen.items()})
    return state | {"model": weights}
