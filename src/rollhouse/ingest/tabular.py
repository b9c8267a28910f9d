"""Parquet, Arrow and DataFrames as JSON lines, so that their values meet the same checks as any other."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from rollhouse.engine import Embedded
from rollhouse.engine.faults import is_transient
from rollhouse.errors import EngineError, InputError
from rollhouse.ingest.batch import BATCH_BYTES

AS_JSON = (
    "max_threads = 1, date_time_output_format = 'iso', output_format_json_escape_forward_slashes = 0, "
    "output_format_json_quote_64bit_integers = 0, output_format_json_quote_decimals = 0"
)


def as_json_lines(engine: Embedded, batches: Iterable[pa.RecordBatch]) -> Iterator[list[bytes]]:
    for batch in batches:
        step = max(1, min(100_000, batch.num_rows * BATCH_BYTES // (2 * batch.nbytes + 1)))
        for start in range(0, batch.num_rows, step):
            table = pa.Table.from_batches([batch.slice(start, step)])
            table = table.cast(pa.schema(field.with_type(_plain(field.type)) for field in table.schema))
            try:
                with engine.arrow(table) as source:
                    lines = engine.output(f"SELECT * FROM {source} SETTINGS {AS_JSON}", "JSONEachRow")
            except EngineError as error:
                if is_transient(error):
                    raise
                raise InputError(f"cannot read the rows: {error}") from None
            yield lines.split(b"\n")[:-1]


def _plain(type: pa.DataType) -> pa.DataType:
    """Dates and times without a zone become text, which is then read in the column's zone."""
    if (pa.types.is_timestamp(type) and type.tz is None) or pa.types.is_date(type) or pa.types.is_null(type):
        return pa.large_string()
    if pa.types.is_string_view(type):
        return pa.large_string()
    if pa.types.is_dictionary(type):
        return _plain(type.value_type)
    if pa.types.is_list(type) or pa.types.is_large_list(type):
        return pa.large_list(_plain(type.value_type))
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_plain(field.type)) for field in type])
    if pa.types.is_map(type):
        return pa.map_(_plain(type.key_type), _plain(type.item_type))
    return type
