"""The DDL of a restore: what is created before the rows, what after them, and what is dropped first."""

from typing import NamedTuple

from rollhouse.change import pause
from rollhouse.change.plan.steps import drop
from rollhouse.model.pipeline import Pipeline, creation_order
from rollhouse.project.files import needs
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, quote
from rollhouse.targets.ddl import Ddl
from rollhouse.targets.target import Target

_NOTHING = Pipeline({}, {}, {})


class Creation(NamedTuple):
    before_rows: list[Ddl]
    after_rows: list[Ddl]
    """Materialized views, which would count the rows again, and constraints, which older rows need not meet."""

    @classmethod
    def of(cls, target: Target, wanted: Pipeline) -> "Creation":
        databases = sorted({name.database for name in wanted.definitions})
        before = [Ddl(Name(each, ""), f"CREATE DATABASE IF NOT EXISTS {quote(each)}") for each in databases]
        after, late = list[Ddl](), set[Name]()
        for name in creation_order(wanted.definitions):
            each = wanted.definitions[name]
            if each.kind in (Kind.VIEW, Kind.REFRESHABLE) or (each.kind is not Kind.TABLE and needs(each) & late):
                late.add(name)
                after.append(Ddl(name, (each.without_first_refresh() if each.destination else each).sql))
                continue
            before.append(Ddl(name, each.sql))
            for (word, label), declaration in each.outline.extras.items() if each.kind is Kind.TABLE else ():
                if word == "CONSTRAINT":
                    before.append(Ddl(name, f"ALTER TABLE {name.sql} DROP CONSTRAINT {quote(label)}"))
                    after.append(Ddl(name, f"ALTER TABLE {name.sql} ADD CONSTRAINT {declaration}"))
        dialect = target.dialect(_NOTHING, wanted, wanted.tables.keys())
        return cls(dialect.statements(before), dialect.statements(after))


def drops(target: Target) -> list[Ddl]:
    """Return the DDL that drops every managed object, and empties the table of dead letters."""
    managed, letters = target.managed(), target.places.dead_letter_log
    buffers = [ddl for view in target.paused_views() for ddl in pause.drop_buffer(target.places, view)]
    objects = [drop(managed.definitions[name]) for name in reversed(creation_order(managed.definitions))]
    spelt = target.dialect(target.deployed(), _NOTHING, set()).statements(objects)
    return [*buffers, *spelt, Ddl(letters, f"TRUNCATE TABLE {letters.sql}")]
