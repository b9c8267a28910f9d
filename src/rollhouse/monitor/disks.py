"""Read how much room the engine's disks have."""

from rollhouse.errors import EngineError
from rollhouse.reports import DiskStatus
from rollhouse.sql.engine import Engine

_ENOUGH_BYTES = 5 << 30


def read_disks(engine: Engine, min_free_mb: int | None) -> tuple[DiskStatus, ...]:
    """Return the local disks, or none if the server does not show them to this user."""
    try:
        rows = engine.rows(
            "SELECT name, free_space, total_space FROM system.disks "
            "WHERE NOT is_remote AND NOT is_read_only AND total_space > 0 ORDER BY name"
        )
    except EngineError as error:
        if error.kind != "ACCESS_DENIED":
            raise
        return ()

    def least(total: int) -> int:
        return min(total // 10, _ENOUGH_BYTES) if min_free_mb is None else min_free_mb << 20

    return tuple(
        DiskStatus(name=name, free_bytes=free, total_bytes=total, is_low=free < least(total))
        for name, free, total in rows
    )
