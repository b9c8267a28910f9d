"""The seam between Rollhouse and ClickHouse."""

from rollhouse.engine.embedded import Engine

__all__ = ["Engine"]
