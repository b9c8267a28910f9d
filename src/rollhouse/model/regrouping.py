"""Tell whether an aggregate is right over partial results: in a chain of views, over a subquery, or after a TTL."""

from collections.abc import Mapping
from dataclasses import replace

from rollhouse.model.aggregates import (
    TypeOf,
    adds_up_by_key,
    has_aggregates,
    is_additive,
    is_state,
    merges_by,
    traits,
    traits_of,
    untyped,
)
from rollhouse.sql.expr import Aggregate, Call, Const, Expr, Ref, aggregates_of, columns_of, subexpressions, substitute


def can_reaggregate(outer: Call, type_of: TypeOf = untyped) -> bool:
    """Tell whether an aggregate over aggregates stays the same when an inner group is split over several rows.

    >>> from rollhouse.model.aggregates import aggregate
    >>> can_reaggregate(aggregate("sum", aggregate("count"))), can_reaggregate(aggregate("max", aggregate("count")))
    (True, False)
    """
    assert outer.aggregate
    own, (value, *others) = traits_of(outer), outer.args or (Const("1"),)
    if own.picks_by and others and not any(map(has_aggregates, others[1:])) and "Merge" not in outer.name:
        return _picks_same_row(value, others[0], own.picks_by)
    if outer.aggregate.base + "".join(outer.aggregate.combinators[:1]) in ("sumMap", "sumMappedArrays") and others:
        return all(adds_up_by_key(each, type_of) for each in outer.args[1 : -1 if "If" in outer.name else None])
    if any(map(has_aggregates, others)):
        return False
    if "Merge" in outer.aggregate.combinators:
        return has_aggregates(value) or own.ignores_repeats
    if not has_aggregates(value):
        return own.ignores_repeats or (outer.aggregate.base == "sum" and is_additive(value))  # A sum of zeros.
    if is_state(value):
        return outer.aggregate.base.startswith("groupBitmap") and own.ignores_repeats
    kept = (each for each in outer.aggregate.combinators if each not in ("State", "SimpleState", "If", "OrNull"))
    function = outer.aggregate.base + "".join(kept)
    if function.endswith("Array") and function != outer.aggregate.base:  # It looks at the elements of lists.
        lists = ("groupArrayArray", "groupUniqArrayArray")[: 1 + own.ignores_repeats]
        return any(merges_by(value, each, type_of) for each in lists)
    return _is_own_merge(function) and merges_by(value, function, type_of)


def _is_own_merge(function: str) -> bool:
    """Tell whether `function` merges its own partial results. A count does not: its results are summed."""
    return not function.startswith(("count", "regr_count")) and traits(function).merged_by is not None


def _picks_same_row(value: Expr, order: Expr, by: str) -> bool:
    """Tell whether the partial result with the least or greatest `order` has the `value` of its whole group."""
    if not has_aggregates(order):
        return not has_aggregates(value) or merges_by(value, "any")
    if not merges_by(order, by):
        return False
    winners = [call.args[:1] for call in aggregates_of(order)]

    def comes_from_picked_row(call: Call) -> bool:
        if traits_of(call).picks_by == by:
            return call.args[1:2] in winners
        return merges_by(call, "any") or (merges_by(call, by) and call.args[:1] in winners)

    return all(map(comes_from_picked_row, aggregates_of(value)))


def reads_partial_results(call: Call, parts: Mapping[str, Expr], type_of: TypeOf = untyped) -> bool:
    """Tell whether an aggregate is right over a table of partial results. `parts` gives each column's aggregate."""
    return can_reaggregate(replace(call, args=tuple(substitute(arg, parts) for arg in call.args)), type_of)


def survives_ttl_group_by(call: Call, folded: Mapping[str, Expr], type_of: TypeOf = untyped) -> bool:
    """Tell whether an aggregate over raw rows stays the same after `TTL ... GROUP BY` has grouped some of them.

    `folded` is the rule's SET clause: each column with its aggregate.
    """
    value = call.args[0] if call.args else None
    for name, mean in folded.items():
        # A mean and the sum of its weights give the weighted sum back.
        weight = _weight_of(mean, Ref(name))
        if isinstance(weight, Ref) and _is_sum_of(folded.get(weight.name), weight):
            products = Call("multiply", (Ref(name), weight)), Call("multiply", (weight, Ref(name)))
            if call == mean or any(_is_sum_of(call, each) for each in products):
                return True
    if not reads_partial_results(call, folded, type_of):
        return False
    if value is None or not (read := columns_of(value) & folded.keys()):
        return True
    # Each column must still stand for itself: after `a = sum(b)`, the sum of `a` is no longer the raw rows'.
    return all(_aggregates_itself(name, folded[name]) for name in read)


def _aggregates_itself(name: str, expr: Expr) -> bool:
    if isinstance(expr, Call) and expr.aggregate:
        return expr.args[:1] == (Ref(name),)
    steps = (part for part in subexpressions(expr) if isinstance(part, Call) and not part.aggregate)
    keeps_value = not any(step.name in ("plus", "minus", "negate", "multiply", "divide") for step in steps)
    return keeps_value and all(_aggregates_itself(name, call) for call in aggregates_of(expr))


def _is_sum_of(expr: Expr | None, value: Expr) -> bool:
    return isinstance(expr, Call) and expr.aggregate == Aggregate("sum") and expr.args == (value,)


def _weight_of(mean: Expr, value: Expr) -> Expr | None:
    match mean:
        case Call("avgWeighted", (averaged, weight)) if averaged == value:
            return weight
        case Call("divide", (Call("sum", (Call("multiply", factors),)), Call("sum", (weight,)))):
            return weight if {*factors} == {value, weight} else None
    return None
