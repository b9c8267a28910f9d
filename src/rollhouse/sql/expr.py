"""SQL expressions as small immutable trees that can be compared, searched and printed."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from rollhouse.sql.quoting import quote

COMBINED = re.compile(
    r"(.+?)(SimpleState|State|Merge|If|Array|Map|ForEach|Tuple|Distinct|OrDefault|OrNull|Resample|ArgMin|ArgMax)"
)
"""Splits the last combinator off the name of an aggregate function."""
LOOKUP = re.compile(r"dict(Get|Has|IsIn)\w*|joinGet\w*")
_OPERATORS = {
    **{"plus": "+", "minus": "-", "multiply": "*", "divide": "/", "modulo": "%", "and": "AND", "or": "OR", "in": "IN"},
    **{"equals": "=", "notEquals": "!=", "less": "<", "greater": ">", "lessOrEquals": "<=", "greaterOrEquals": ">="},
}
_VOLATILE = re.compile(
    r"now|now64|nowinblock\d*|today|yesterday|current_?(date|timestamp)|utc_?timestamp|rand.*|generate.*"
    r"|(block|row)number.*|blocksize|running.*|neighbor|hostname|uptime|(initial_?)?query_?id"
)


@dataclass(frozen=True)
class Ref:
    """A reference to a column."""

    name: str

    @property
    def sql(self) -> str:
        return quote(self.name)


@dataclass(frozen=True)
class Const:
    """A literal, or any SQL that is treated as one."""

    sql: str


@dataclass(frozen=True)
class Aggregate:
    """An aggregate function's name, split into base and combinators: `sumIfState` is `sum`, `If` and `State`."""

    base: str
    combinators: tuple[str, ...] = ()


@dataclass(frozen=True)
class Call:
    """A call of a function. Operators and lambdas are calls too, under their functions' names, such as `plus`."""

    name: str
    args: tuple["Expr", ...] = ()
    parameters: tuple["Expr", ...] = ()
    aggregate: Aggregate | None = None

    @property
    def sql(self) -> str:
        lists = (self.parameters, self.args) if self.parameters else (self.args,)
        return self.name + "".join(f"({', '.join(part.sql for part in parts)})" for parts in lists)


@dataclass(frozen=True)
class Opaque:
    """A value that one source row does not determine: a subquery, a window function or a joined column."""

    sql: str
    parts: tuple["Expr", ...] = ()


Expr = Ref | Const | Call | Opaque


def _children(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if isinstance(expr, Call) else expr.parts if isinstance(expr, Opaque) else ()


def subexpressions(expr: Expr) -> Iterator[Expr]:
    """Yield `expr` and every expression inside it, parents first."""
    yield expr
    for child in _children(expr):
        yield from subexpressions(child)


def columns_of(expr: Expr) -> frozenset[str]:
    if isinstance(expr, Ref):
        return frozenset([expr.name])
    if isinstance(expr, Call) and expr.name == "lambda":
        return columns_of(expr.args[1]) - columns_of(expr.args[0])
    return frozenset().union(*map(columns_of, _children(expr)))


def substitute(expr: Expr, values: Mapping[str, Expr]) -> Expr:
    """Return `expr` with each column that is in `values` replaced by its value.

    >>> substitute(Call("plus", (Ref("a"), Ref("b"))), {"a": Const("1")}).sql
    'plus(1, `b`)'
    """
    if isinstance(expr, Ref):
        return values.get(expr.name, expr)
    if isinstance(expr, Call):
        if expr.name == "lambda":
            bound = columns_of(expr.args[0])
            values = {name: value for name, value in values.items() if name not in bound}
        args = tuple(substitute(arg, values) for arg in expr.args)
        return Call(expr.name, args, expr.parameters, expr.aggregate)
    return expr


def show(expr: Expr) -> str:
    """Return `expr` as a person would write it, for messages.

    >>> show(Call("multiply", (Call("plus", (Ref("net"), Ref("tax"))), Const("100"))))
    '(net + tax) * 100'
    """
    if isinstance(expr, Ref):
        return expr.name if expr.name.isascii() and expr.name.isidentifier() else expr.sql
    if not isinstance(expr, Call):
        return " ".join(expr.sql.split())
    if expr.name in _OPERATORS and len(expr.args) > 1:
        parts = (f"({show(a)})" if isinstance(a, Call) and a.name in _OPERATORS else show(a) for a in expr.args)
        return f" {_OPERATORS[expr.name]} ".join(parts)
    lists = (expr.parameters, expr.args) if expr.parameters else (expr.args,)
    return expr.name + "".join(f"({', '.join(map(show, parts))})" for parts in lists)


def aggregates_of(expr: Expr) -> list[Call]:
    return [part for part in subexpressions(expr) if isinstance(part, Call) and part.aggregate]


def is_volatile(expr: Expr) -> bool:
    """Tell whether `expr` may give another value for the same row, as `now()` and `rand()` do."""
    return any(isinstance(part, Call) and _VOLATILE.fullmatch(part.name.lower()) for part in subexpressions(expr))


def lookups_of(expr: Expr) -> list[Call]:
    """Return the calls in `expr` that read a dictionary or a Join table."""
    return [part for part in subexpressions(expr) if isinstance(part, Call) and LOOKUP.fullmatch(part.name)]


def is_repeatable(expr: Expr) -> bool:
    """Tell whether `expr` always gives the same value for a row: it is not volatile, and looks nothing up."""
    return not (lookups_of(expr) or is_volatile(expr))


def is_of_one_row(expr: Expr) -> bool:
    """Tell whether `expr` has one value for a row, which that row alone decides."""
    return is_repeatable(expr) and not any(
        isinstance(part, Opaque) or (isinstance(part, Call) and (part.aggregate or part.name == "arrayJoin"))
        for part in subexpressions(expr)
    )
