"""Debezium's change events. `envelope` turns each into a plain JSON row, which is then converted as any event is."""
