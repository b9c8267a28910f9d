"""Whether results computed insert by insert combine into the result over all rows."""

import re
from collections.abc import Callable

from rollhouse.sql.expr import Call, Const, Expr, Ref, aggregates_of, follows

_CAST = re.compile(r"to(U?Int|Float|Decimal)\d+|CAST|_CAST|accurateCast|toNullable|assumeNotNull|materialize|identity")
_SUMS = ("sum", "count", "sumKahan", "sumWithOverflow")
_NEUTRAL = {"If", "Array", "OrNull", "OrDefault", "Merge", "SimpleState"}
# What gives the values that a SimpleAggregateFunction of another name merges.
_FEEDS = {
    "any": {"any", "anyLast"},
    "anyLast": {"any", "anyLast"},
    "groupArrayArray": {"groupArray"},
    "groupUniqArrayArray": {"groupUniqArray"},
    **{
        f"{f}{form}": {f, f"{f}Map", f"{f}MappedArrays"}
        for f in ("sum", "min", "max")
        for form in ("Map", "MappedArrays")
    },
}


def is_linear(expr: Expr, is_amount: Callable[[Expr], bool], varies: Callable[[Expr], bool]) -> bool:
    """Whether `expr` is a weighted sum of amounts, so that adding up its values is adding up theirs."""
    if is_amount(expr) or expr in (Const("0"), Const("0.0"), Const("NULL")):
        return True
    if not isinstance(expr, Call):
        return False

    def linear(*parts: Expr) -> bool:
        return all(is_linear(part, is_amount, varies) for part in parts)

    args, fixed = expr.args, [not varies(arg) for arg in expr.args]
    match expr.name:
        case "plus" | "minus" | "negate" | "ifNull" | "coalesce":
            return linear(*args)
        case "multiply":
            return (fixed[0] and linear(args[1])) or (fixed[1] and linear(args[0]))
        case "divide":
            return fixed[1] and linear(args[0])
        case "if" | "multiIf":
            return all(fixed[:-1:2]) and linear(*args[1::2], args[-1])
    return bool(_CAST.fullmatch(expr.name)) and linear(args[0])


def is_additive(expr: Expr) -> bool:
    def is_sum(part: Expr) -> bool:
        function = part.aggregate if isinstance(part, Call) else None
        return bool(function and function.base in _SUMS and set(function.combinators) <= _NEUTRAL)

    return is_linear(expr, is_sum, lambda part: bool(aggregates_of(part)))


def merges_by(expr: Expr, function: str) -> bool:
    """Whether `function` over the values of `expr` for each insert gives its value for all rows."""
    if function in ("sum", "sumWithOverflow"):
        return is_additive(expr)
    if not isinstance(expr, Call):
        return False
    if expr.aggregate:
        wanted = {function, *_FEEDS.get(function, ())}
        return expr.aggregate.base in wanted and "Distinct" not in expr.aggregate.combinators
    varying = [arg for arg in expr.args if aggregates_of(arg)]
    keeps_order = (
        follows(Call(expr.name, (Ref("x"), Const("NULL"))), "x") or _CAST.fullmatch(expr.name) or expr.name == "plus"
    )
    return bool(keeps_order) and len(varying) == 1 and merges_by(varying[0], function)


def combines(expr: Expr) -> bool:
    """Whether a reader can put the partial results together at all."""
    function = expr.aggregate if isinstance(expr, Call) else None
    if function and function.combinators[-1:] == ("State",):
        return True
    known = ("sum", "min", "max", "groupBitOr", "groupBitAnd", "groupBitXor", *_FEEDS)
    return any(merges_by(expr, each) for each in known)
