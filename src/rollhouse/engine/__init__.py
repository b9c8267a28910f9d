"""The seam between Rollhouse and ClickHouse."""

from rollhouse.engine.base import Engine
from rollhouse.engine.embedded import Embedded

__all__ = ["Embedded", "Engine"]
