"""Excel workbooks."""

import csv
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from orchestration.errors import InputError

MOST_BYTES = 2**30  # unpacked
MOST_CELLS = 20_000_000


def first_sheet_as_csv(workbook: bytes, shown: str) -> bytes:
    """So that a sheet reads as the CSV file saved from it would. A formula gives its last computed value."""
    rows: list[tuple[Any, ...]] = []
    width = filled = 0
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and other parts that hold no values
            for row in _rows(workbook, shown):
                # Formatting alone makes cells, up to the sheet's edges.
                rows.append(tuple(itertools.dropwhile(lambda cell: cell is None, reversed(row)))[::-1])
                width, filled = max(width, len(rows[-1])), filled + bool(rows[-1])
                if width * filled > MOST_CELLS:
                    raise InputError(f"{shown}: has over {MOST_CELLS:,} cells. Save it as CSV.")
    except InputError:
        raise
    except Exception as error:  # a damaged workbook raises errors of zip, XML and openpyxl's own
        fix = "Save it as .xlsx without a password, or as CSV."
        raise InputError(f"{shown}: can't be read as an Excel workbook: {error}. {fix}") from None
    text = io.StringIO()
    csv.writer(text).writerows(row and [*row, *[None] * (width - len(row))] for row in rows)
    return text.getvalue().encode()


def _rows(workbook: bytes, shown: str) -> Iterator[tuple[Any, ...]]:
    import openpyxl  # slow to import

    if sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(workbook)).infolist()) > MOST_BYTES:
        raise InputError(f"{shown}: unpacks to over {MOST_BYTES >> 30} GiB. Save it as CSV.")
    sheets = openpyxl.load_workbook(io.BytesIO(workbook), read_only=True, data_only=True).worksheets
    for sheet in (sheet for sheet in sheets if sheet.sheet_state == "visible"):
        sheet.reset_dimensions()  # some programs state them wrongly
        if any(cell is not None for row in sheet.values for cell in row):
            yield from sheet.values
            return
