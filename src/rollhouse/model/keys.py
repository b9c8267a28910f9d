"""What the key of a table tells about the rows that share it."""

import re
from collections.abc import Collection

from rollhouse.model.pipeline import Pipeline, Table, View
from rollhouse.sql.expr import Call, Const, Expr, columns_of, follows, is_volatile, substitute

# The seconds in each bucket, in an order in which each lies inside the next. A week lies only inside itself.
_GRAINS = {
    **{"toStartOfSecond": 1, "toStartOfMinute": 60, "toMinute": 60, "toStartOfFiveMinutes": 300},
    **{"toStartOfTenMinutes": 600, "toStartOfFifteenMinutes": 900, "toStartOfHour": 3600, "toHour": 3600},
    **dict.fromkeys(["toDate", "toDate32", "toStartOfDay", "toYYYYMMDD", "toDayOfWeek", "toDayOfMonth"], 86400),
    **dict.fromkeys(["toMonday", "toStartOfWeek", "toISOWeek", "toYearWeek"], 7 * 86400),
    **dict.fromkeys(["toStartOfMonth", "toYYYYMM", "toMonth"], 30 * 86400),
    **dict.fromkeys(["toStartOfQuarter", "toQuarter"], 90 * 86400),
    **dict.fromkeys(["toStartOfYear", "toYear"], 360 * 86400),
}
_UNITS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400, "month": 30 * 86400}
_UNITS |= {"quarter": 90 * 86400, "year": 360 * 86400}
_ONE_TO_ONE = re.compile(r"\w*[hH]ash\d*|toString|negate|tuple|toLowCardinality|toUnixTimestamp\w*|assumeNotNull|hex")


def is_decided_by(expr: Expr, keys: Collection[Expr], table: Table) -> bool:
    """Whether rows that agree on `keys` agree on `expr`."""
    for key in keys:
        if key == expr or _lies_inside(key, expr):
            return True
        if isinstance(key, Call) and _ONE_TO_ONE.fullmatch(key.name) and is_decided_by(expr, key.args, table):
            return True
    if isinstance(expr, Call) and not expr.aggregate and not is_volatile(expr):
        return all(is_decided_by(arg, keys, table) for arg in expr.args)
    return isinstance(expr, Const)


def _lies_inside(key: Expr, expr: Expr) -> bool:
    inner, outer = _bucket(key), _bucket(expr)
    is_whole = any(follows(key, column) for column in columns_of(key))
    return bool(is_whole and inner and outer and inner[0] == outer[0] and outer[1] % inner[1] == 0)


def _bucket(expr: Expr) -> tuple[Expr, int] | None:
    """The moment that `expr` rounds, and the size of its bucket."""
    if not isinstance(expr, Call) or not expr.args:
        return None
    moment, size = expr.args[0], _GRAINS.get(expr.name)
    if expr.name == "toStartOfInterval" and isinstance(step := expr.args[1], Call) and step.args[0].sql.isdigit():
        size = _UNITS.get(step.name.removeprefix("toInterval").lower(), 0) * int(step.args[0].sql)
    elif expr.name.lower() in ("datetrunc", "date_trunc"):
        moment, size = expr.args[1], _UNITS.get(expr.args[0].sql.strip("'").lower())
    if not size:
        return None
    finer = _bucket(moment)
    return (finer[0], max(size, finer[1])) if finer else (moment, size)


def key_decides(pipeline: Pipeline, view: View, expr: Expr) -> bool:
    """Whether source rows that `view` puts under one key of its destination agree on `expr`."""
    keys = [substitute(key, view.select.outputs) for key in pipeline.tables[view.destination].key]
    return is_decided_by(expr, keys, pipeline.tables[view.source])
