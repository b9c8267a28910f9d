"""JSONCompactEachRow: each row is an array, whose values go to the columns by position."""

import json
from collections.abc import Iterator

from rollhouse.errors import InputError
from rollhouse.ingest.batch import Batch, Layout
from rollhouse.ingest.formats import bracketed
from rollhouse.ingest.formats.base import Chunk, DecodeContext, Format, Inserted, with_headers
from rollhouse.ingest.formats.json_events import JsonEvents

DEFAULT = b"DEFAULT"
"""In the place of a value, it leaves the column out, as it does in Values."""


class JsonCompactEachRow(Format):
    name = "JSONCompactEachRow"
    insert_names = with_headers("jsoncompacteachrow")

    def split_insert(self, inserted: Inserted) -> Iterator[Chunk]:
        rows, names = bracketed.rows(inserted.data, b"[]"), inserted.names
        if rows and inserted.header_rows:
            try:
                names, *types = (tuple(map(str, json.loads(row))) for row in rows[: inserted.header_rows])
            except ValueError:
                raise InputError("the header is not JSON") from None
            inserted.check_header(names, *types)
        yield chunk_of(rows[inserted.header_rows :], names, inserted)

    def decode(self, batch: Batch, context: DecodeContext) -> JsonEvents:
        events, lines = JsonEvents.of(batch), {}
        keys = [json.dumps(name, ensure_ascii=False).encode() + b":" for name in batch.layout.header or ()]
        template = b"{%b}" % b",".join(key.replace(b"%", b"%%") + b"%b" for key in keys)
        for row, message in enumerate(batch.messages):
            if len(cells := bracketed.cells(message)) != len(keys):
                events.reject(
                    row, "the row has the wrong number of cells", f"it has {len(cells)} and should have {len(keys)}"
                )
            elif DEFAULT in cells:
                lines[row] = b"{%b}" % b",".join(k + v for k, v in zip(keys, cells, strict=True) if v != DEFAULT)
            else:
                lines[row] = template % tuple(cells)
        events.keep_decoded(lines)
        return events


def chunk_of(rows: list[bytes], names: tuple[str, ...], inserted: Inserted, *, binary: bool = False) -> Chunk:
    layout = Layout(JsonCompactEachRow.name, header=names, binary=binary, columns=inserted.listed)
    return Chunk(layout, rows, 1, [*range(len(rows))], "row")
