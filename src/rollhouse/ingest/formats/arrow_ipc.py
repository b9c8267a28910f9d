"""Arrow's own file and stream formats. Their rows become messages of JSON, as those of Parquet do."""

from collections.abc import Iterator

import pyarrow as pa

from rollhouse.errors import InputError
from rollhouse.ingest.batch import Layout
from rollhouse.ingest.formats import arrow
from rollhouse.ingest.formats.base import Chunk, Format, Inserted


class ArrowIpc(Format):
    name = "Arrow"
    insert_names = ("arrow", "arrowstream")
    is_text = False

    def split_insert(self, inserted: Inserted) -> Iterator[Chunk]:
        rows = 0
        try:
            for lines in arrow.as_json_lines(inserted.engine, _batches(inserted)):
                first, rows = rows + 1, rows + len(lines)
                yield Chunk(Layout(binary=True, columns=inserted.listed), lines, first, unit="row")
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read it as Arrow: {error}") from None


def _batches(inserted: Inserted) -> Iterator[pa.RecordBatch]:
    if inserted.format == "arrow":
        file = pa.ipc.open_file(inserted.data)
        batches = map(file.get_batch, range(file.num_record_batches))
    else:
        batches = pa.ipc.open_stream(inserted.data)
    for batch in batches:
        batch.validate(full=True)  # Arrow would follow a wrong offset out of the buffer.
        yield batch
