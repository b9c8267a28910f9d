"""`Person`: the value that is erased, as conditions on rows."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from rollhouse.errors import InputError
from rollhouse.ingest.erased import Erased, hash_of, hash_sql
from rollhouse.model.holders import Holders
from rollhouse.model.pipeline import Pipeline, Table
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Expr, Ref
from rollhouse.sql.quoting import literal
from rollhouse.state.values import ErasedColumn
from rollhouse.targets.target import Target

_LONGEST = 4096


@dataclass(frozen=True)
class Person:
    engine: Engine
    column: ErasedColumn
    value: str
    spellings: frozenset[bytes]
    """The value as it was given, and as each type that holds it prints it."""

    @classmethod
    def of(cls, target: Target, pipeline: Pipeline, column: ErasedColumn, holders: Holders, value: str) -> "Person":
        if not 0 < len(value) <= _LONGEST:
            raise InputError(f"give a value of 1 to {_LONGEST} characters, as in {column.names[0]}=42")
        if not holders:
            raise InputError(f"{column.names[0]} holds several values in a row; name a column that holds one")
        engine = target.engine
        types = {_type(engine, pipeline.tables[name], each) for name in holders for each in holders[name]}
        if not (texts := set(filter(None, (_text(engine, value, type) for type in types)))):
            raise InputError(f"that is no value of {column.names[0]}, which is a {min(types)}")
        return cls(engine, column, value, frozenset(each.encode(errors="surrogateescape") for each in {value, *texts}))

    @property
    def records(self) -> dict[str, int]:
        """What `Journal.erased_values` gets."""
        return {f"{self.column.salt} {hash}": length for hash, length in self._lengths.items()}

    def erased(self, holders: Holders) -> Erased:
        return Erased(self.column, self._lengths, holders)

    def by_hash(self, holders: Iterable[Expr]) -> str:
        """Return a condition that does not show the value, and so may be stored."""
        hashes = ", ".join(map(str, sorted(self._lengths)))
        return f"({' OR '.join(f'{hash_sql(self.column.salt, each)} IN ({hashes})' for each in holders)})"

    def by_value(self, table: Table, holders: Iterable[Expr]) -> str:
        """Return a condition that is quick to evaluate."""
        types = {each: _type(self.engine, table, each) for each in holders}
        tests = [
            f"{each.sql} = accurateCast({literal(self.value)}, {literal(type)}) AND isNotNull({each.sql})"
            for each, type in types.items()
            if _text(self.engine, self.value, type)
        ]
        return f"({' OR '.join(tests)})" if tests else "0"

    def count(self, table: Table, holders: Collection[Expr]) -> int:
        return int(self.engine.value(f"SELECT count() FROM {table.name.sql} WHERE {self.by_value(table, holders)}"))

    @property
    def _lengths(self) -> dict[int, int]:
        return {hash_of(self.column.salt, each): len(each) for each in self.spellings}


def _type(engine: Engine, table: Table, holder: Expr) -> str:
    """Return the holder's type, without what only says how it is stored."""
    if isinstance(holder, Ref):
        return table.columns[holder.name].type.bare.sql
    found = engine.rows(f"DESCRIBE (SELECT assumeNotNull({holder.sql}) FROM {table.name.sql})")[0][1]
    return re.sub(r"^LowCardinality\((.*)\)$", r"\1", found)


def _text(engine: Engine, value: str, type: str) -> str | None:
    """Return `value` as `type` prints it, or None if that has no such value."""
    text: str | None = engine.local.value(f"SELECT toString(accurateCastOrNull({literal(value)}, {literal(type)}))")
    return text
