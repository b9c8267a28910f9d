"""Turning Arrow rows, from Parquet or a DataFrame, into JSON lines, so that they are checked like all other events."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from rollhouse.errors import EngineError, InputError
from rollhouse.ingest.batch import BATCH_BYTES
from rollhouse.ingest.formats import tagged_values
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.faults import is_transient

_UNITS = {"s": ("seconds", 1), "ms": ("millis", 10**3), "us": ("micros", 10**6)}


def as_json_lines(engine: LocalEngine, batches: Iterable[pa.RecordBatch]) -> Iterator[list[bytes]]:
    """Yield a line for each row, in lists of about a batch's size."""
    for batch in batches:
        step = rows_at_once(batch)
        for start in range(0, batch.num_rows, step):
            try:
                table = pa.table([_plain(each) for each in batch.slice(start, step).columns], batch.schema.names)
                with engine.arrow(table) as source:
                    lines = tagged_values.as_json_lines(engine, source)
            except (EngineError, pa.ArrowException) as error:
                if isinstance(error, EngineError) and is_transient(error):
                    raise
                raise InputError(f"cannot read the rows: {error}") from None
            yield lines


def rows_at_once(batch: pa.RecordBatch) -> int:
    """Return how many rows like those of `batch` make about a batch's size of JSON."""
    size = sum(map(_unpacked_bytes, batch.columns))
    return int(max(1, min(100_000, batch.num_rows * BATCH_BYTES // (2 * size + 1))))


def _unpacked_bytes(array: pa.Array) -> int:
    """A value that is stored once for many rows counts for each, as if all had the longest."""
    from pyarrow import compute

    type, types = array.type, pa.types
    if types.is_dictionary(type) or types.is_run_end_encoded(type):
        values = array.dictionary if types.is_dictionary(type) else array.values
        if values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
            return len(array) * int(compute.max(compute.binary_length(values)).as_py() or 1)
        return len(array) * _unpacked_bytes(values) // max(1, len(values))
    if types.is_struct(type):
        return sum(map(_unpacked_bytes, array.flatten()))
    if types.is_list(type) or types.is_large_list(type) or types.is_fixed_size_list(type):
        return _unpacked_bytes(array.flatten())
    return int(array.nbytes)


def _plain(array: pa.Array) -> pa.Array:
    """Return `array` in types that the engine prints with their meaning, at any depth.

    Dates and times without a zone become text, which is then read in the column's zone.
    """
    from pyarrow import compute

    type, types = array.type, pa.types
    if isinstance(type, pa.BaseExtensionType):
        return array if type.extension_name == "arrow.uuid" else _plain(array.storage)
    if types.is_dictionary(type):
        return _plain(array.dictionary).take(array.indices)
    if types.is_run_end_encoded(type):
        return _plain(compute.run_end_decode(array))
    if types.is_timestamp(type) and type.tz:
        return _zoned_times(array)
    if types.is_timestamp(type) or types.is_date(type) or types.is_null(type) or types.is_string_view(type):
        return array.cast(pa.large_string())
    if types.is_decimal(type) and not 0 <= type.scale <= type.precision:
        return array.cast(pa.large_string())
    if types.is_struct(type) and type.num_fields:
        names = [field.name for field in type]
        return pa.StructArray.from_arrays([*map(_plain, array.flatten())], names, mask=array.is_null())
    if types.is_union(type):
        return _union(array)
    return _container(array) if types.is_nested(type) and not types.is_struct(type) else array


def _zoned_times(array: pa.Array) -> pa.Array:
    """Tag times with a zone if any is out of the engine's range, as it would print the nearest time in range."""
    from pyarrow import compute

    if array.type.unit in _UNITS and array.null_count < len(array):
        (unit, per_second), ticks = _UNITS[array.type.unit], array.cast(pa.int64())
        if any(each // per_second not in tagged_values.SECONDS for each in compute.min_max(ticks).as_py().values()):
            return pa.StructArray.from_arrays([ticks], [tagged_values.tag(f"timestamp-{unit}")], mask=array.is_null())
    return array


def _container(array: pa.Array) -> pa.Array:
    """Return a map or a list in plain types. If any is null, all are tagged, as the engine would print it as empty."""
    from pyarrow import compute

    is_map = pa.types.is_map(array.type)
    lists = array.view(pa.list_(array.type.field(0))) if is_map else array
    lengths = compute.list_value_length(lists).fill_null(0).cast(pa.int64())
    offsets = pa.concat_arrays([pa.array([0], pa.int64()), compute.cumulative_sum(lengths)])
    if is_map:
        plain = pa.MapArray.from_arrays(offsets.cast(pa.int32()), *map(_plain, lists.flatten().flatten()))
    else:
        plain = pa.LargeListArray.from_arrays(offsets, _plain(lists.flatten()))
    if not array.null_count:
        return plain
    nothing = pa.repeat(pa.scalar({}, pa.struct([])), len(array))
    return pa.StructArray.from_arrays([plain, nothing], [tagged_values.OPEN, tagged_values.CLOSE], mask=array.is_null())


def _union(array: pa.Array) -> pa.Array:
    array = pa.concat_arrays([array])  # The type codes of a slice would be those of the whole.
    parts = [_plain(array.field(n)) for n in range(array.type.num_fields)]
    if array.type.mode == "sparse":
        return pa.UnionArray.from_sparse(array.type_codes, parts, type_codes=array.type.type_codes)
    return pa.UnionArray.from_dense(array.type_codes, array.offsets, parts, type_codes=array.type.type_codes)
