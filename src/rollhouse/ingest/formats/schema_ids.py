"""Where Confluent's serializers put the id of a message's schema: in a header, or at the start of the value."""

from collections.abc import Sequence
from uuid import UUID

from rollhouse.ingest.batch import Batch

HEADER = b"__value_schema_id"
ID_SIZES = {0: 5, 1: 17}
"""The size of a schema id, by its first byte. A number of four bytes follows a 0, and a GUID follows a 1."""
BAD_HEADER = f"its header {HEADER.decode()} does not hold a schema id"
NO_ID = "it has no schema id, at its start or in a header"

SchemaId = int | UUID


def schema_id(data: bytes) -> SchemaId:
    return UUID(bytes=data[1:]) if data[0] else int.from_bytes(data)


def header_ids(batch: Batch, among: Sequence[int]) -> dict[int, bytes]:
    """Return the schema ids that the messages `among` have in a header. The last such header counts, as in Java.

    Dead letters keep the virtual columns, so a retry finds the same headers.
    """
    if not batch.virtual:
        return {}
    all_names = zip(among, batch.virtual("_headers.name", among), strict=True)
    found = {row: names for row, names in all_names if HEADER in names}
    return {
        row: dict(zip(names, values, strict=True))[HEADER]
        for (row, names), values in zip(found.items(), batch.virtual("_headers.value", list(found)), strict=True)
    }
