"""The properties of aggregate functions, and when partial results can be merged into the result for all rows.

A partial result is the value of an expression over some of a group's rows, such as those of one insert.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from functools import cache

from rollhouse.model.buckets import is_monotonic_in
from rollhouse.sql.expr import (
    COMBINED,
    Aggregate,
    Call,
    Const,
    Expr,
    Ref,
    aggregates_of,
    columns_of,
)
from rollhouse.sql.types import Type

TypeOf = Callable[[Expr], Type | None]
"""Returns the type of an expression, or None if it is unknown. A cast to an unknown type is taken to be exact."""


class Accuracy(Enum):
    """How far two computations of an aggregate over the same rows may differ."""

    EXACT = "not at all"
    ADDED = "by rounding, if it adds floats"
    ROUNDED = "by rounding"
    ESTIMATED = "by the error of a sketch"
    SAMPLED = "by chance"


@dataclass(frozen=True)
class Traits:
    """The properties of an aggregate function. The defaults are the cautious ones, for an unknown function."""

    merged_by: str | None = None
    """The function that merges its finished partial results: `sum` for `count`, and none for `avg`."""
    ignores_repeats: bool = False
    """Whether a row that comes twice leaves the result as it is."""
    by_arrival: bool = False
    """Whether the result depends on the order of the rows."""
    is_list: bool = False
    """Whether the result is a list, of which row order changes only the order, unless a parameter limits its size."""
    has_zero: bool = False
    """Whether the result for no rows means that there were none. A count of 0 does, and a minimum of 0 does not."""
    picks_by: str | None = None
    """`min` for `argMin` and `max` for `argMax`: how the row is picked. Among rows that tie, the first wins."""
    is_small: bool = False
    """Whether the state stays a few values, however many rows there are."""
    accuracy: Accuracy = Accuracy.ROUNDED

    def is_repeatable(self, *, has_parameters: bool) -> bool:
        """Tell whether the same rows in another order give the same value, or a list of the same elements."""
        return not (self.by_arrival or (self.is_list and has_parameters))


def _each(names: str, traits: Traits) -> dict[str, Traits]:
    return dict.fromkeys(names.split(), traits)


def _merging_themselves(names: str, traits: Traits) -> dict[str, Traits]:
    return {name: replace(traits, merged_by=name) for name in names.split()}


_EXACT = Traits(accuracy=Accuracy.EXACT)
_OF_A_SET = replace(_EXACT, ignores_repeats=True)
_SUM = Traits("sum", has_zero=True, is_small=True, accuracy=Accuracy.ADDED)
_SAMPLED_QUANTILES = [
    "",
    "BFloat16",
    "BFloat16Weighted",
    "DD",
    "Deterministic",
    "GK",
    "InterpolatedWeighted",
    "TDigest",
]
_SAMPLED_QUANTILES += ["TDigestWeighted", "Timing", "TimingWeighted"]
_EXACT_QUANTILES = ("", "Exclusive", "High", "Inclusive", "Low", "Weighted", "WeightedInterpolated")
FUNCTIONS: dict[str, Traits] = {
    **_each("sum sumKahan sumWithOverflow", _SUM),
    **_each("count regr_count", replace(_SUM, accuracy=Accuracy.EXACT)),
    **_each(
        "sumMappedArrays sumMapWithOverflow sumMapFiltered sumMapFilteredWithOverflow",
        replace(_SUM, merged_by="sumMap", is_small=False),
    ),
    "sumCount": replace(_SUM, merged_by=None),
    **_merging_themselves("min max groupBitOr groupBitAnd", replace(_OF_A_SET, is_small=True)),
    **_merging_themselves("groupBitXor", replace(_EXACT, is_small=True)),
    **_each("avg avgWeighted", Traits(is_small=True)),
    **{f"{name}MappedArrays": replace(_OF_A_SET, merged_by=f"{name}Map") for name in ("min", "max")},
    **_each("argMin argAndMin", replace(_OF_A_SET, picks_by="min", is_small=True)),
    **_each("argMax argAndMax", replace(_OF_A_SET, picks_by="max", is_small=True)),
    **_each("uniqExact uniqUpTo groupBitmap", replace(_OF_A_SET, has_zero=True)),
    **_each(
        "uniq uniqCombined uniqCombined64 uniqHLL12 uniqTheta",
        Traits(ignores_repeats=True, has_zero=True, accuracy=Accuracy.ESTIMATED),
    ),
    **_each("groupBitmapOr groupBitmapAnd singleValueOrNull retention", _OF_A_SET),
    **_each("groupBitmapXor maxIntersections maxIntersectionsPosition", _EXACT),
    "groupArray": replace(_EXACT, merged_by="groupArrayArray", is_list=True),
    "groupUniqArray": replace(_OF_A_SET, merged_by="groupUniqArrayArray", is_list=True),
    "groupArrayIntersect": replace(_OF_A_SET, merged_by="groupArrayIntersect", is_list=True),
    "groupArraySorted": replace(_EXACT, merged_by="groupArraySortedArray"),
    "groupArrayLast": Traits("groupArrayLastArray", by_arrival=True),
    **_merging_themselves(
        "any anyLast any_respect_nulls anyLast_respect_nulls",
        Traits(ignores_repeats=True, by_arrival=True, is_small=True),
    ),
    **_each(
        "anyHeavy topK topKWeighted approx_top_k approx_top_sum histogram groupConcat groupFormat deltaSum "
        "deltaSumTimestamp groupArraySample groupArrayMovingAvg groupArrayMovingSum groupArrayInsertAt "
        "estimateCompressionRatio stochasticLinearRegression stochasticLogisticRegression",
        Traits(by_arrival=True),
    ),
    **{f"quantile{s}{kind}": Traits(accuracy=Accuracy.SAMPLED) for s in ("", "s") for kind in _SAMPLED_QUANTILES},
    **{f"quantile{s}Exact{kind}": _EXACT for s in ("", "s") for kind in _EXACT_QUANTILES},
}
"""The traits of each known function, by its canonical name without combinators."""

PICKS = ("min", "max", "any", "anyLast", "argMin", "argMax")
"""The functions that return one of the values of their first argument."""

_CAST = re.compile(r"to(U?Int|Float|Decimal)\d+|CAST|_CAST|accurateCast|toNullable|assumeNotNull|materialize|identity")
_ROUNDINGS = ("round", "roundBankers", "floor", "ceil", "ceiling", "trunc", "truncate")
_ZEROS = (Const("0"), Const("0.0"), Const("NULL"))
_EMPTY = re.compile(r"(_?CAST\()?(\[\]|array\(\)|map\(\)|emptyArray\w+\(\))(, '.*'\))?")
_LIST, _SET = "groupArrayArray", "groupUniqArrayArray"
_REORDERINGS = ("arraySort", "arrayReverseSort", "arrayReverse", "reverse")
_BY_ELEMENT = ("arrayFilter", "arrayMap", "arrayFlatten", "flatten", *_REORDERINGS)
_KEEPS_WHOLE = ("plus", "minus", "multiply", "modulo", "negate", "abs", "least", "greatest", "toFloat64", "ifNull")


@cache
def traits(function: str) -> Traits:
    """Return the traits of an aggregate function, whose name may have combinators.

    >>> traits("countIf").merged_by, traits("maxMap").merged_by, traits("countDistinct").merged_by
    ('sum', 'maxMap', None)
    """
    if function in FUNCTIONS:
        return FUNCTIONS[function]
    if not (found := COMBINED.fullmatch(function)):
        return Traits()
    inner = traits(found[1])
    match found[2]:
        case "Distinct":
            merged_by = inner.merged_by if inner.ignores_repeats else None
            merged_by = "groupUniqArrayArray" if found[1] == "groupArray" else merged_by
            return replace(inner, merged_by=merged_by, ignores_repeats=True, is_small=False)
        case "Map" | "ForEach" | "Tuple" | "Resample" as form:
            # Its value holds one of the inner function's for each key or position.
            merged_by = inner.merged_by + form if inner.merged_by and form != "Resample" else None
            by_arrival = inner.by_arrival or inner.is_list or inner.picks_by is not None
            return Traits(
                merged_by, inner.ignores_repeats, by_arrival, has_zero=inner.has_zero, accuracy=inner.accuracy
            )
        case "State" | "ArgMin" | "ArgMax":
            return replace(inner, merged_by=None)
    return inner


def traits_of(call: Call) -> Traits:
    """Return the traits of an aggregate call, which may use an alias such as `median`."""
    assert call.aggregate
    return traits(call.aggregate.base + "".join(call.aggregate.combinators))


def aggregate(function: str, *args: Expr) -> Call:
    """Build a call of the aggregate `function`, which may end in `State`."""
    base = function.removesuffix("State")
    return Call(function, args, (), Aggregate(base, ("State",) * (base != function)))


def has_aggregates(expr: Expr) -> bool:
    return bool(aggregates_of(expr))


def is_state(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.aggregate is not None and "State" in expr.aggregate.combinators


def untyped(_: Expr) -> None:
    """Know no type. Pass this as a TypeOf to judge an expression by its form alone."""
    return


def is_additive(expr: Expr, type_of: TypeOf = untyped) -> bool:
    """Tell whether the partial results of `expr` add up to its result for all rows.

    >>> revenue, orders = aggregate("sum", Ref("amount")), aggregate("count")
    >>> is_additive(Call("minus", (revenue, orders))), is_additive(Call("divide", (revenue, orders)))
    (True, False)
    """
    if not isinstance(expr, Call):
        return expr in _ZEROS
    if expr.aggregate:
        return traits_of(expr).merged_by == "sum"

    def add_up(*parts: Expr) -> bool:
        return all(is_additive(part, type_of) for part in parts)

    args, fixed = expr.args, [not has_aggregates(arg) for arg in expr.args]
    match expr.name:
        case "plus" | "minus":
            # A NULL on one side would take the other side's partial result with it.
            return add_up(*args) and not any(_is_nullable(arg, type_of) for arg in args)
        case "negate":
            return add_up(*args)
        case "ifNull" | "coalesce":
            return add_up(args[0]) and all(each in _ZEROS for each in args[1:])
        case "multiply":
            return (fixed[0] and add_up(args[1])) or (fixed[1] and add_up(args[0]))
        case "divide":
            return fixed[1] and add_up(args[0]) and not ((type := type_of(expr)) and type.is_decimal)
        case "if" | "multiIf":
            return all(fixed[:-1:2]) and add_up(*args[1::2], args[-1])
    if expr.name in _ROUNDINGS:
        digits, kept = fraction_digits(args[0], type_of), args[1].sql if args[1:] else "0"
        return digits is not None and kept.isdecimal() and digits <= int(kept) and add_up(args[0])
    return bool(_CAST.fullmatch(expr.name)) and add_up(args[0]) and not _drops_digits(expr, type_of)


def _drops_digits(cast: Call, type_of: TypeOf) -> bool:
    result = type_of(cast)
    if result is None or result.is_float:
        return False
    digits = fraction_digits(cast.args[0], type_of)
    return digits is None or digits > result.scale


def fraction_digits(expr: Expr, type_of: TypeOf) -> int | None:
    """Return how many digits `expr` can have after the point, or None if there is no known limit."""
    type = type_of(expr)
    if type and (type.is_integer or type.is_decimal):
        return type.scale
    if isinstance(expr, Const):
        return 0 if re.fullmatch(r"-?\d+(\.0*)?", expr.sql) else None
    if not isinstance(expr, Call) or not expr.args:
        return None
    if expr.name in _ROUNDINGS and all(re.fullmatch(r"0|-\d+", digits.sql) for digits in expr.args[1:]):
        return 0
    if expr.aggregate and expr.aggregate.base in ("sum", *PICKS):
        parts = expr.args[:1]
    elif expr.name in ("if", "multiIf"):
        parts = (*expr.args[1::2], expr.args[-1])
    else:
        parts = expr.args if expr.name in _KEEPS_WHOLE else ()
    return 0 if parts and all(fraction_digits(part, type_of) == 0 for part in parts) else None


def merges_by(expr: Expr, function: str, type_of: TypeOf = untyped) -> bool:
    """Tell whether `function` over the partial results of `expr` gives its result for all rows."""
    wanted = traits(function).merged_by
    if wanted == "sum":
        return is_additive(expr, type_of)
    if wanted is None or not isinstance(expr, Call):
        return False
    if expr.aggregate:
        # Which row comes first or last is not promised, so one of these is as good as another.
        return (found := traits_of(expr).merged_by or "") == wanted or (_is_any(found) and _is_any(wanted))
    varying = [arg for arg in expr.args if has_aggregates(arg)]
    if _is_any(wanted):
        return bool(varying) and all(merges_by(arg, function) for arg in varying)
    if expr.name in ("if", "multiIf") and not any(map(has_aggregates, expr.args[:-1:2])):
        # A branch without an aggregate is merged in once for each partial result.
        fixed = (arg for arg in (*expr.args[1::2], expr.args[-1]) if arg not in varying)
        is_harmless = traits(wanted).ignores_repeats or all(arg in _ZEROS or _EMPTY.fullmatch(arg.sql) for arg in fixed)
        return is_harmless and bool(varying) and all(merges_by(arg, function, type_of) for arg in varying)
    if expr.name == "map" and wanted.endswith("Map") and not any(map(has_aggregates, expr.args[::2])):
        return all(merges_by(each, wanted.removesuffix("Map"), type_of) for each in expr.args[1::2])
    if (expr.name, wanted) in (("greatest", "max"), ("least", "min")):
        return bool(varying) and all(merges_by(arg, function, type_of) for arg in varying)
    if wanted == _LIST or (wanted == _SET and expr.name == "arrayDistinct"):
        return _joins_by_element(expr, as_set=wanted == _SET, type_of=type_of)
    return len(varying) == 1 and _commutes(expr, varying[0], wanted, type_of) and merges_by(varying[0], wanted, type_of)


def _joins_by_element(expr: Expr, *, as_set: bool, type_of: TypeOf) -> bool:
    """Tell whether the partial results of the list `expr` together have the elements of its result for all rows.

    Their order does not count, and `as_set`, neither does how often each occurs.
    """
    if not isinstance(expr, Call) or not has_aggregates(expr):
        return bool(_EMPTY.fullmatch(expr.sql)) or as_set
    if expr.aggregate:
        return traits_of(expr).merged_by in (_LIST, _SET)[: 1 + as_set]
    lists = [arg for arg in expr.args if has_aggregates(arg)]
    if expr.name in ("if", "multiIf") and not any(map(has_aggregates, expr.args[:-1:2])):
        lists = [*expr.args[1::2], expr.args[-1]]
    elif expr.name == "arrayConcat":
        lists = list(expr.args)
    elif expr.name in _BY_ELEMENT and expr.args[2:]:
        # Several lists are read side by side, so each needs an element for each row.
        return not has_aggregates(expr.args[0]) and all(
            isinstance(each, Call) and each.name == "groupArray" and not _is_nullable(each.args[0], type_of)
            for each in expr.args[1:]
        )
    elif not (expr.name in _BY_ELEMENT or _CAST.fullmatch(expr.name) or (as_set and expr.name == "arrayDistinct")):
        return False
    return all(_joins_by_element(each, as_set=as_set, type_of=type_of) for each in lists)


def _is_any(function: str) -> bool:
    return function.removesuffix("_respect_nulls") in ("any", "anyLast")


def _commutes(step: Call, value: Expr, function: str, type_of: TypeOf) -> bool:
    """Tell whether applying `step` to each partial result of `value` is like applying it after `function` merges."""
    if _CAST.fullmatch(step.name):
        given, result = type_of(value), type_of(step)
        if given and result and function.startswith("sum"):
            return all(a.scale <= b.scale and a.is_float <= b.is_float for a, b in _paired(given, result))
        return not (given and result and result.bare.name == "String" != given.bare.name)  # Text sorts another way.
    if function in ("min", "max"):
        is_rounded = step.name in _ROUNDINGS and step.args[0] is value
        return is_rounded or is_monotonic_in(
            replace(step, args=tuple(_as_function_of_x(arg, value) for arg in step.args)), "x"
        )
    return function == _SET and step.name in ("arrayFilter", *_REORDERINGS)


def _as_function_of_x(arg: Expr, value: Expr) -> Expr:
    return Ref("x") if arg is value else Const("NULL") if columns_of(arg) else arg


def _paired(a: Type, b: Type) -> list[tuple[Type, Type]]:
    return list(zip(a.leaves(), b.leaves(), strict=False))


def merging_function(expr: Expr, type_of: TypeOf = untyped) -> str | None:
    """Return the function that merges the partial results of `expr`, if there is one."""
    candidates = (traits_of(call).merged_by for call in aggregates_of(expr))
    return next((each for each in candidates if each and merges_by(expr, each, type_of)), None)


def combines(expr: Expr, type_of: TypeOf = untyped) -> bool:
    """Tell whether the partial results of `expr` can be merged at all, as states or by some function."""
    return is_state(expr) or merging_function(expr, type_of) is not None


def adds_up_by_key(values: Expr, type_of: TypeOf = untyped) -> bool:
    """Tell whether partial results of the array `values` add up by a parallel array of keys, as in `sumMap`."""
    match values:
        case Call("array", elements):
            return all(is_additive(each, type_of) for each in elements)
        case Call("tupleElement" | "mapValues", (whole, *_)):
            return merges_by(whole, "sumMap", type_of)
        case Call(name, (inner, *_)) if _CAST.fullmatch(name):
            return adds_up_by_key(inner, type_of)
    is_limited = any(call.parameters for call in aggregates_of(values))
    return merges_by(values, "sumForEach", type_of) or (merges_by(values, "groupArrayArray") and not is_limited)


def may_be_empty(call: Call, type_of: TypeOf = untyped) -> bool:
    """Tell whether an aggregate can skip every row of a group, and then return a zero that looks like a value."""
    assert call.aggregate
    combinators = {*call.aggregate.combinators}
    gives_null = "OrNull" in combinators or _is_nullable(call, type_of)
    skips = combinators & {"If", "Array"} or (
        "OrDefault" in combinators and any(_is_nullable(a, type_of) for a in call.args)
    )
    return bool(skips) and not gives_null and not traits_of(call).has_zero


def _is_nullable(expr: Expr, type_of: TypeOf) -> bool:
    return (type := type_of(expr)) is not None and type.nullable
