"""Writing tables."""

from collections.abc import Iterable
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from orchestration.data import files
from orchestration.errors import InputError

_FORMULA = r"^[\s]*[=+@-]|^[\t\r]"
_NUMBER = r"^\s*[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?$"


def as_parquet(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pa.parquet.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def is_csv(location: str) -> bool:
    name = files.name_of(location).lower()
    if not name.endswith((".csv", ".parquet", ".pq")):
        raise InputError(f"{files.without_credentials(location)}: should end in .parquet or .csv.")
    return name.endswith(".csv")


def write_tables(location: str, tables: Iterable[pa.Table]) -> int:
    """Writes one after another to one file, which appears only when it is whole. Returns the number of rows.

    A column that is empty throughout the first table is taken for text, which any later value can become.
    """
    as_csv, rows, writer = is_csv(location), 0, None
    with files.drafting(location) as sink, ExitStack() as stack:
        for table in map(_for_spreadsheets, tables) if as_csv else tables:
            if writer is None:
                schema = pa.schema(one.with_type(pa.string()) if one.type == pa.null() else one for one in table.schema)
                writer = stack.enter_context((pa.csv.CSVWriter if as_csv else pa.parquet.ParquetWriter)(sink, schema))
            writer.write_table(table.cast(schema))
            rows += table.num_rows
    return rows


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    """A vector becomes a column for each entry. Text that a spreadsheet would run gets an apostrophe."""
    columns: dict[str, pa.Array] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_dictionary(column.type):
            column = column.cast(column.type.value_type)
        if pa.types.is_fixed_size_list(column.type) and not pa.types.is_nested(column.type.value_type):
            columns |= {f"{name}_{index}": pc.list_element(column, index) for index in range(column.type.list_size)}
        elif pa.types.is_nested(column.type):
            raise InputError(f"The column '{name}' holds lists or records, which CSV can't. Write to .parquet.")
        else:
            is_text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
            columns[name] = _defused(column.cast(pa.string())) if is_text else column
    return pa.table(list(columns.values()), names=_defused(pa.array(list(columns))).to_pylist())


def _defused(text: pa.Array) -> pa.Array:
    risky = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
