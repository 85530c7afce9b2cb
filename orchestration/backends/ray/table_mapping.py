"""Maps a stream of tables over a Ray cluster with Ray Data, where there is a cluster."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa

from orchestration.backends.ray.cluster import joined_cluster
from orchestration.errors import InputError

Mapper = Callable[[pa.Table], pa.Table]
Mapping = Callable[[Iterator[pa.Table]], Iterator[pa.Table]]

_WAVE_BYTES = 2**30


class _OnWorker:
    def __init__(self, make: Callable[[], Mapper]) -> None:
        self.make, self.mapper = make, None

    def __call__(self, table: pa.Table) -> pa.Table:
        try:
            self.mapper = mapper = self.mapper or self.make()  # type: ignore[assignment]
            return mapper(table)
        except InputError as error:  # Ray would bury the message in a traceback
            return pa.table({"": [str(error)]})


@contextmanager
def mapping(address: str | None, make: Callable[[], Mapper], here: Mapper) -> Iterator[Mapping]:
    """`make` gives each worker its own mapper. The results keep their order."""
    if (cluster := joined_cluster(address)) is None:
        yield lambda tables: map(here, tables)
        return
    from orchestration.backends.ray.connection import connected

    with tempfile.TemporaryDirectory() as scratch, connected(cluster, os.path.join(scratch, "ray.log")):
        yield lambda tables: _spread(tables, make)


def _spread(tables: Iterator[pa.Table], make: Callable[[], Mapper]) -> Iterator[pa.Table]:
    import ray.data

    resources = ray.cluster_resources()
    gpus = int(resources.get("GPU", 0))
    # The input is read here, since other nodes may not see it, and in waves, which bounds memory.
    while wave := _take(tables, min(_WAVE_BYTES, resources["object_store_memory"] / 4)):
        dataset = ray.data.from_arrow_refs(wave)
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars = False
        workers = min(len(wave), gpus or max(1, int(resources.get("CPU", 1))))
        mapped = dataset.map_batches(
            _OnWorker,
            fn_constructor_args=(make,),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
            num_cpus=1,
            num_gpus=min(gpus, 1),
        )
        for bundle in mapped.iter_internal_ref_bundles():
            for table in ray.get(list(bundle.block_refs)):
                if table.column_names == [""]:
                    raise InputError(table[0][0].as_py())
                yield table


def _take(tables: Iterator[pa.Table], most_bytes: float) -> list[Any]:
    import ray

    taken = []
    for table in tables:
        taken.append(ray.put(table))
        if (most_bytes := most_bytes - table.nbytes) <= 0:
            break
    return taken
