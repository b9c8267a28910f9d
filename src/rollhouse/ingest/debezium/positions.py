"""A change event's version: its position in the database's log.

PostgreSQL logs a change when it is made, and sends it when it is committed. So a transaction that was open while a
snapshot was taken has lower positions than the snapshot's rows, and is newer all the same. Its changes get the position
just after the snapshot's, which no other change has, as the log is aligned to 8 bytes.
"""

from collections.abc import Mapping

from rollhouse.sql.quoting import literal
from rollhouse.state.values import Snapshot

SOURCE = "Tuple(lsn String, sequence String, ts_ms String, snapshot String, file String, pos String, row String)"
"""The members of `source` that are read."""

_CLOCK_SKEW_MS = 60_000
_LAST_COMMIT, _LAST_CHANGE = (f"toUInt64OrNull(JSONExtractString(source.sequence, {n}))" for n in (1, 2))
_LSN = f"coalesce(toUInt64OrNull(source.lsn), {_LAST_CHANGE})"
"""The rows of an incremental snapshot have only the sequence."""
_BINLOG = (
    "bitShiftLeft(toUInt64OrNull(extract(source.file, '([0-9]+)$')), 40) + toUInt64OrNull(source.pos) "
    "+ toUInt64OrZero(source.row)"
)
SNAPSHOT = (
    f"if(op = 'r', (ifNull({_LSN}, 0), toInt64OrZero(source.ts_ms) * (source.snapshot != 'incremental')), (0, 0))"
)
"""SQL for the fields of a row's Snapshot, which are 0 if it is no row of a snapshot of PostgreSQL."""


def version(snapshots: Mapping[int, Snapshot]) -> str:
    """Return SQL for the version, or NULL. `snapshots` has the last one as of row 0, and of each that starts one."""
    rows = sorted(snapshots)
    position, began = (
        f"{literal([snapshots[row][n] for row in rows])}[arrayCount(first -> first <= row, {literal(rows)})]"
        for n in range(2)
    )
    # The first transaction after a snapshot has no commit before it.
    is_first = f"source.sequence != '' AND {began} > 0 AND toInt64OrZero(source.ts_ms) > {began} - {_CLOCK_SKEW_MS}"
    was_open = f"op != 'r' AND {_LSN} <= {position} AND ifNull({_LAST_COMMIT} >= {position}, {is_first})"
    return f"coalesce(if(ifNull({was_open}, 0), toUInt64({position} + 1), {_LSN}), {_BINLOG})"
