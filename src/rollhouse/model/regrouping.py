"""Aggregates over rows that are themselves partial results: in a chain, under a subquery, or folded by a TTL."""

from collections.abc import Mapping
from dataclasses import replace

from rollhouse.model.aggregates import (
    TypeOf,
    adds_up_by_key,
    has_aggregates,
    is_state,
    merges_by,
    traits,
    traits_of,
    untyped,
)
from rollhouse.sql.expr import Aggregate, Call, Const, Expr, Ref, aggregates_of, columns_of, parts_of, substitute


def regroups(outer: Call, type_of: TypeOf = untyped) -> bool:
    """Whether an aggregate of aggregates is the same if an inner group comes in several parts."""
    assert outer.aggregate
    own, (value, *others) = traits_of(outer), outer.args or (Const("1"),)
    if own.picks_by and others and not any(map(has_aggregates, others[1:])) and "Merge" not in outer.name:
        return _picks_again(value, others[0], own.picks_by)
    if outer.aggregate.base + "".join(outer.aggregate.combinators[:1]) in ("sumMap", "sumMappedArrays") and others:
        return all(adds_up_by_key(each, type_of) for each in outer.args[1 : -1 if "If" in outer.name else None])
    if any(map(has_aggregates, others)):
        return False
    if "Merge" in outer.aggregate.combinators:
        return has_aggregates(value) or own.ignores_repeats
    if not has_aggregates(value):
        return own.ignores_repeats
    if is_state(value):
        return outer.aggregate.base.startswith("groupBitmap") and own.ignores_repeats
    kept = (each for each in outer.aggregate.combinators if each not in ("State", "SimpleState", "If", "OrNull"))
    function = outer.aggregate.base + "".join(kept)
    if function.endswith("Array") and function != outer.aggregate.base:  # It looks at the elements of lists.
        lists = ("groupArrayArray", "groupUniqArrayArray")[: 1 + own.ignores_repeats]
        return any(merges_by(value, each, type_of) for each in lists)
    return _is_own_merge(function) and merges_by(value, function, type_of)


def _is_own_merge(function: str) -> bool:
    """Whether `function` over its own results is `function` again. A count is merged by a sum, and is not."""
    return not function.startswith(("count", "regr_count")) and traits(function).merged_by is not None


def _picks_again(value: Expr, order: Expr, by: str) -> bool:
    """Whether the part with the least or greatest `order` has the `value` that its whole group has."""
    if not has_aggregates(order):
        return not has_aggregates(value) or merges_by(value, "any")
    if not merges_by(order, by):
        return False
    winners = [call.args[:1] for call in aggregates_of(order)]

    def goes_with_it(call: Call) -> bool:
        if traits_of(call).picks_by == by:
            return call.args[1:2] in winners
        return merges_by(call, "any") or (merges_by(call, by) and call.args[:1] in winners)

    return all(map(goes_with_it, aggregates_of(value)))


def reads_parts(call: Call, parts: Mapping[str, Expr], type_of: TypeOf = untyped) -> bool:
    """Whether an aggregate is right over a table of partial results. `parts` says what each such column holds."""
    return regroups(replace(call, args=tuple(substitute(arg, parts) for arg in call.args)), type_of)


def folds_again(call: Call, folded: Mapping[str, Expr], type_of: TypeOf = untyped) -> bool:
    """Whether an aggregate over raw rows is the same when some of them have been folded into one.

    `folded` gives each column that such a row sets, as an aggregate of those rows.
    """
    value = call.args[0] if call.args else None
    for name, mean in folded.items():
        # A mean and the sum of its weights give the weighted sum back.
        weight = _weight_of(mean, Ref(name))
        if isinstance(weight, Ref) and _is_sum_of(folded.get(weight.name), weight):
            products = Call("multiply", (Ref(name), weight)), Call("multiply", (weight, Ref(name)))
            if call == mean or any(_is_sum_of(call, each) for each in products):
                return True
    if not reads_parts(call, folded, type_of):
        return False
    if value is None or not (read := columns_of(value) & folded.keys()):
        return True
    # Each column must still stand for itself: after `a = sum(b)`, the sum of `a` is no longer the raw rows'.
    return all(_holds_itself(name, folded[name]) for name in read)


def _holds_itself(name: str, expr: Expr) -> bool:
    if isinstance(expr, Call) and expr.aggregate:
        return expr.args[:1] == (Ref(name),)
    steps = (part for part in parts_of(expr) if isinstance(part, Call) and not part.aggregate)
    keeps_value = not any(step.name in ("plus", "minus", "negate", "multiply", "divide") for step in steps)
    return keeps_value and all(_holds_itself(name, call) for call in aggregates_of(expr))


def _is_sum_of(expr: Expr | None, value: Expr) -> bool:
    return isinstance(expr, Call) and expr.aggregate == Aggregate("sum") and expr.args == (value,)


def _weight_of(mean: Expr, value: Expr) -> Expr | None:
    match mean:
        case Call("avgWeighted", (averaged, weight)) if averaged == value:
            return weight
        case Call("divide", (Call("sum", (Call("multiply", factors),)), Call("sum", (weight,)))):
            return weight if {*factors} == {value, weight} else None
    return None
