"""The earlier definitions of the tables that migrations have changed, as the engine would have stored them."""

from collections.abc import Iterator
from typing import NamedTuple

from rollhouse.model.pipeline import Table
from rollhouse.project.isolation import stand_in
from rollhouse.project.kafka_tables import as_null_table
from rollhouse.project.migrations import Migrations
from rollhouse.project.rehearsal import rehearse
from rollhouse.project.sql_files import Place
from rollhouse.sql.engine import Engine
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name


class FormerTable(NamedTuple):
    """What a table was until the statement at `place`."""

    place: Place
    table: Table
    is_another: bool
    """Whether the statement gave its name to another table, and did not alter it."""


def former_tables(engine: Engine, migrations: Migrations, name: Name) -> Iterator[FormerTable]:
    """Yield the versions of a table, the latest first. One that the engine refuses by itself is left out."""
    versions = migrations.objects[name].versions if name in migrations.objects else []
    numbered = {
        Name(name.database, str(n)): each
        for n, each in enumerate(versions)
        if each.before.kind is Kind.TABLE and each.before.engine.lower() != "distributed"
    }
    statements = {key: stand_in(each.before.for_one_node().unconfigured()) for key, each in numbered.items()}
    tried = {
        key: (as_null_table(each) if each.engine == "Kafka" else each).named(key) for key, each in statements.items()
    }
    made = rehearse(engine, tried).definitions
    for key, version in reversed(numbered.items()):
        if key in made:
            yield FormerTable(version.place, Table.of(made[key].named(name)), version.is_another)
