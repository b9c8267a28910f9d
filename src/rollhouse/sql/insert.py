"""An INSERT that brings its own data."""

from collections.abc import Mapping
from dataclasses import dataclass

from rollhouse.sql.quoting import Name


@dataclass(frozen=True)
class Insert:
    table: Name
    columns: tuple[str, ...]
    """Empty if the statement lists none."""
    format: str
    settings: Mapping[str, object]
    parameters: Mapping[str, str]
    data: bytes
