"""Parquet files. Their rows become messages of JSON, so a dead letter holds the JSON of its row."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from rollhouse.errors import InputError
from rollhouse.ingest.batch import Layout
from rollhouse.ingest.formats import arrow
from rollhouse.ingest.formats.base import Chunk, Format, Input

_MEASURED_ROWS = 32


class Parquet(Format):
    name = "Parquet"
    file_names = insert_names = ("parquet",)
    magic = b"PAR1"
    is_text = False

    def split(self, input: Input) -> Iterator[Chunk]:
        with ExitStack() as stack:
            if not (path := input.path):  # Parquet is read from its end, which a compressed stream cannot seek to.
                path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "unpacked")
                with path.open("wb") as copy:
                    shutil.copyfileobj(input.stream, copy)
            try:
                file, rows = _open(path, stack), 0
                # The sizes in the file's metadata count a repeated value once, so the first rows are measured.
                step = next(map(arrow.rows_at_once, file.iter_batches(_MEASURED_ROWS)), 1)
                for lines in arrow.as_json_lines(input.engine, file.iter_batches(step)):
                    first, rows = rows + 1, rows + len(lines)
                    yield Chunk(Layout(binary=True), lines, first, unit="row", done=rows / file.metadata.num_rows)
            except (pa.ArrowException, OSError) as error:
                raise InputError(f"cannot read it as Parquet: {error}") from None


def _open(path: Path, stack: ExitStack) -> Any:
    """Open the file with the finest unit that holds its INT96 times, as Spark and Hive write them.

    Read as nanoseconds, they wrap around outside the years 1677 to 2262.
    """
    from pyarrow import parquet

    opened = partial(parquet.ParquetFile, path, buffer_size=1 << 20, pre_buffer=False)
    fine, coarse = (stack.enter_context(opened(coerce_int96_timestamp_unit=unit)) for unit in ("ns", "us"))
    columns = [column.path for column in fine.schema if column.physical_type == "INT96"]
    both = zip(fine.iter_batches(columns=columns), coarse.iter_batches(columns=columns), strict=True) if columns else ()
    return fine if all(exact.cast(rough.schema, safe=False).equals(rough) for exact, rough in both) else coarse
