"""DataFrames among the settings. Each is saved as a Parquet file in the storage, and the setting becomes its path."""

from dataclasses import replace
from typing import Any

from orchestration.config import keys
from orchestration.config.document import Document
from orchestration.config.python_values import Frame
from orchestration.data import files
from orchestration.data.fingerprints import digest
from orchestration.errors import SettingError
from orchestration.records.folder import make_storage, storage_root

ENDING = ".dataframe.parquet"


def with_frames_saved(document: Document) -> Document:
    found = {key: value for key, value in keys.leaves(document.values) if isinstance(value, Frame)}
    if not found:
        return document
    storage = storage_root(document.values.get("storage"), document.origin("storage").folder)
    paths = {}
    for key, held in found.items():
        content = _as_parquet(key, held.frame)
        location = files.join(storage, "dataframes", f"{digest(content)[:16]}{ENDING}")
        with files.storage_errors():
            make_storage(storage)
            if not files.exists(location):
                files.write(location, content)
        paths[key] = {"path": location} if key == "data" else location
    return replace(document, values=keys.with_values(document.values, paths))


def _as_parquet(key: str, frame: Any) -> bytes:
    import pyarrow as pa

    from orchestration.data.outputs import as_parquet

    try:
        if not type(frame).__module__.startswith("pandas"):
            return as_parquet(pa.table(frame))
        # As a column of the data, the row numbers that a filter leaves behind would be learnt from.
        return as_parquet(pa.Table.from_pandas(frame, preserve_index=None if keys.is_within(key, "params") else False))
    except (pa.ArrowException, ValueError) as error:
        raise SettingError(key, f"is a DataFrame that can't be saved as Parquet: {error}") from None
