"""One graph in a NumPy archive."""

import io
import zipfile
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from orchestration import InputError, SettingError, files, suggest
from trainables.graphs.collection import Collection, from_arrays
from trainables.graphs.settings import FileSettings


class _Arrays(dict[str, Any]):
    """Loads an array only when it is asked for: archives often hold pickled names besides."""

    def __init__(self, archive: NpzFile) -> None:
        self.archive = archive

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else self.archive.get(name, default)


def read_npz(location: str, settings: FileSettings, labelled: bool) -> Collection:
    shown = files.without_credentials(location)
    try:
        archive = NpzFile(io.BytesIO(files.read(location)))
        arrays = _Arrays(archive)
        if settings.target:
            arrays["y"] = archive.get(settings.target)
        if "attr_indptr" in archive:
            arrays["x"] = _compressed(archive, "attr").toarray()
        if "adj_indptr" in archive:
            edges = _compressed(archive, "adj").tocoo()
            arrays |= {"edge_index": np.stack([edges.row, edges.col]), "num_nodes": edges.shape[0]}
            arrays |= {"edge_weight": edges.data} if (edges.data != 1).any() else {}
        if settings.target and settings.target not in archive and labelled:
            raise SettingError("data.target", f"is not in {shown}. {suggest(settings.target, archive)}")
        return from_arrays([arrays], shown)
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        raise InputError(f"{shown}: can't be read as an archive of plain arrays: {error}") from None


def _compressed(archive: NpzFile, name: str) -> Any:
    from scipy.sparse import csr_array

    parts = tuple(archive[f"{name}_{part}"] for part in ("data", "indices", "indptr"))
    matrix = csr_array(parts, tuple(archive[f"{name}_shape"]))
    matrix.check_format()
    return matrix
