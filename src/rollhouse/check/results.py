"""Rules about which result of a view goes to which column. The engine matches them by name."""

import difflib

from rollhouse.check.rule import ERROR, WARNING, Fault, Faults, Link, listed
from rollhouse.model.pipeline import Merge
from rollhouse.sql.columns import Column
from rollhouse.sql.expr import Expr, Ref, aggregates_of, columns_of

_ALIKE = 0.75


def unused_result(link: Link) -> Faults:
    """Find a result of a view that the destination has no column for. It is an error if the result seems meant for a
    column that stays unfilled.
    """
    if meant := _meant_for(link):
        yield Fault(
            ERROR,
            f"{link.name} has no column {listed(meant)}, and the view does not fill {listed(meant.values())}",
            ", ".join(f"... AS {column}" for column in meant.values()),
        )
    if spare := [name for name in link.view.unused if name not in meant]:
        message = f"{link.name} has no column for {listed(spare)}, which the view computes in vain"
        yield Fault(WARNING, message, f"leave {'them' if spare[1:] else 'it'} out, or add to {link.name}")


def unfilled_column(link: Link) -> Faults:
    """Find a column that the view leaves at zero. It is an error if a TTL then deletes every row."""
    table, meant = link.table, _meant_for(link).values()
    expiring = {name for expiry in table.ttl_rules for name in columns_of(expiry.at)}
    deciding = {name for expr in [*table.key, *table.definition.engine_arguments[:1]] for name in columns_of(expr)}
    is_shared = len(link.pipeline.views_into(table.name)) > 1
    empty = []
    for column in _unfilled(link):
        if column.default or column.name in meant:
            continue
        if column.name in expiring and not column.type.nullable:
            yield Fault(
                ERROR,
                f"the view does not fill {column.name}, so it is 1970 and the TTL of {link.name} deletes every row",
            )
        elif column.name in deciding or not is_shared:
            empty.append(column.name)
    if empty:
        verb = "they are" if empty[1:] else "it is"
        yield Fault(WARNING, f"the view does not fill {listed(empty)}, so in {link.name} {verb} always zero or empty")


def _unfilled(link: Link) -> list[Column]:
    table = link.table
    set_by_rollhouse = (table.version, table.deleted) if link.view.is_final else ()
    return [c for c in table.stored if c.name not in link.view.select.outputs and Ref(c.name) not in set_by_rollhouse]


def _meant_for(link: Link) -> dict[str, str]:
    """Return the unused results that seem meant for an unfilled column, by name or by role, with that column."""
    free = {column.name.lower(): column for column in _unfilled(link) if column.insertable}
    found = {}
    for name in link.view.unused:
        for close in difflib.get_close_matches(name.lower(), free, 1, _ALIKE):
            found[name] = free.pop(close).name
    for name, expr in link.view.unused.items():
        fitting = (key for key, column in free.items() if _has_same_role(link, name, expr, column))
        if name not in found and (key := next(fitting, None)):
            found[name] = free.pop(key).name
    return found


def _has_same_role(link: Link, name: str, expr: Expr, column: Column) -> bool:
    """Whether no view fills `column`, and the result has no alias, or both are measures, or both are keys."""
    if column.default or any(column.name in view.select.outputs for view in link.pipeline.views_into(link.table.name)):
        return False
    merge = link.table.merges[column.name]
    if "(" in name:
        return True
    if aggregates_of(expr):
        return merge is not Merge.KEY and (column.type.is_number or merge is Merge.FUNCTION)
    if link.has_group_by:
        return merge is Merge.KEY and bool(columns_of(expr))
    return (
        merge in (Merge.KEY, Merge.SUM, Merge.FUNCTION)
        and link.result_types.get(name, column.type).bare == column.type.bare
    )
