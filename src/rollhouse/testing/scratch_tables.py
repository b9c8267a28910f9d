"""Empty, merge and refresh the tables of a scratch warehouse."""

from rollhouse.model.pipeline import Pipeline, creation_order
from rollhouse.sql.engine import Engine
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name


def empty(engine: Engine, tables: list[Name]) -> None:
    """Truncate the tables and the dead letters, and stop their merges until `merge` is called."""
    for name in [*tables, engine.places.dead_letter_log]:
        engine.execute(f"SYSTEM START MERGES {name.sql}; TRUNCATE TABLE {name.sql}; SYSTEM STOP MERGES {name.sql}")


def merge(engine: Engine, tables: list[Name]) -> None:
    for name in tables:
        engine.execute(f"SYSTEM START MERGES {name.sql}; OPTIMIZE TABLE {name.sql} FINAL")


def refresh(engine: Engine, pipeline: Pipeline, *, also_appending: bool) -> None:
    for name in creation_order(pipeline.definitions):
        definition = pipeline.definitions[name]
        if definition.kind is Kind.REFRESHABLE and (also_appending or not definition.appends):
            engine.execute(f"SYSTEM REFRESH VIEW {name.sql}; SYSTEM WAIT VIEW {name.sql}")
