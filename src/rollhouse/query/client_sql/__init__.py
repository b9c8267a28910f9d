"""The SQL that ClickHouse's clients send over the network: what it means, and keeping it to the project's objects."""
