"""ClickHouse's own HTTP interface, for its clients."""
