"""What `backup` and `restore` tell of a backup."""

from datetime import UTC, datetime

from rollhouse.backup.manifest import Manifest
from rollhouse.model.pipeline import stores_seen_keys
from rollhouse.reports import BackupReport


def report_on(manifest: Manifest, place: str, copied_bytes: int | None = None) -> BackupReport:
    """Without `copied_bytes`, all were copied."""
    tables = [each for each in manifest.rows if each.of == "table" and not stores_seen_keys(each.name)]
    size = sum(file.size for file in manifest.files)
    return BackupReport(
        place=place,
        moment=datetime.fromtimestamp(manifest.moment, UTC),
        tables=len(tables),
        rows=sum(each.count for each in tables),
        bytes=size,
        copied_bytes=size if copied_bytes is None else copied_bytes,
        notes=tuple(manifest.notes),
    )
