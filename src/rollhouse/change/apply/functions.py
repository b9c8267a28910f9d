"""Deploying the functions of CREATE FUNCTION, for people's queries. Tables and views have their bodies written in."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rollhouse.errors import ChangeRefusedError
from rollhouse.reports import Step
from rollhouse.sql.functions import Function
from rollhouse.sql.quoting import literal, quote
from rollhouse.sql.secrets import hide_secrets
from rollhouse.targets.target import Target


class _Statement(NamedTuple):
    action: str
    name: str
    reason: str
    sql: str


def steps(target: Target, wanted: Sequence[Function]) -> list[Step]:
    """Raises ChangeRefusedError if a function that Rollhouse did not create is in the way."""
    found = _statements(target, wanted)
    return [Step(action=action, name=name, reason=why, sql=(hide_secrets(sql),)) for action, name, why, sql in found]


def apply(target: Target, wanted: Sequence[Function]) -> None:
    """Each statement may be run again, and intake needs none, so they run outside the commit of the change."""
    record, names = target.journal.functions, {each.name for each in wanted}
    statements, managed = list(_statements(target, wanted)), record.all().keys()
    if added := [record.set(name, True) for name in names - managed]:
        target.commit(added)
    for each in statements:
        target.engine.execute(each.sql)
    if gone := [record.remove(name) for name in managed - names]:
        target.commit(gone)


def _statements(target: Target, wanted: Sequence[Function]) -> Iterator[_Statement]:
    engine, managed, everywhere = target.engine, target.journal.functions.all(), target.on_all_nodes()
    if not (names := sorted({*managed, *(each.name for each in wanted)})):
        return
    rows = engine.rows(f"SELECT name, create_query FROM system.functions WHERE has({literal(names)}, name)")
    deployed = {name: Function.of(engine.parser.parse(sql)) for name, sql in rows if sql}
    for each in wanted:
        if each.name not in deployed:
            yield _Statement("create", each.name, "new function", each.creating(engine.parser, everywhere))
        elif each != deployed[each.name] and each.text(engine.parser) != deployed[each.name].text(engine.parser):
            if each.name not in managed:
                raise ChangeRefusedError(
                    f"the function {each.name} exists, and was not made by Rollhouse; drop it, or declare it as it is"
                )
            yield _Statement("replace", each.name, "its body changed", each.creating(engine.parser, everywhere))
    for name in sorted(deployed.keys() - {each.name for each in wanted}):
        yield _Statement(
            "drop", name, "no file declares it", f"DROP FUNCTION IF EXISTS {quote(name)} {everywhere}".strip()
        )
