"""SQL that looks at each scalar inside a value, through arrays, maps, tuples, variants and typed paths."""

from collections.abc import Callable

from rollhouse.sql.quoting import literal
from rollhouse.sql.types import Type


def anywhere_in(type: Type, value: str, test: Callable[[Type, str], str], depth: int = 0) -> str:
    """Return SQL for whether some scalar in `value` meets a condition, or '' if there is none for any of them.

    `test` returns the condition for a scalar's type and SQL, or ''.
    """
    type, item = type.bare, f"__item{depth}"
    if type.name in ("Array", "Map", "Nested"):
        element = type.inner[0] if type.name == "Array" else Type("Tuple", type.inner)
        items = f"arrayZip(mapKeys({value}), mapValues({value}))" if type.name == "Map" else value
        inner = anywhere_in(element, item, test, depth + 1)
        return inner and f"arrayExists({item} -> {inner}, {items})"
    if type.name == "Variant":
        parts = [f"variantElement({value}, {literal(each.sql)})" for each in type.inner]
    elif type.family == "JSON":
        parts = [f"getSubcolumn({value}, {literal(path)})" for path in type.labels]
    elif type.name == "Tuple":
        parts = [f"tupleElement({value}, {n})" for n, _ in enumerate(type.inner, 1)]
    else:
        return (condition := test(type, value)) and f"ifNull({condition}, 0)"
    conditions = (anywhere_in(each, part, test, depth) for each, part in zip(type.inner, parts, strict=True))
    return " OR ".join(filter(None, conditions))
