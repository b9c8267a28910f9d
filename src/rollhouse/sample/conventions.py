"""Deciding `decimal_mark` and `date_order` from the values of a sample. Where they do not decide, the user has to."""

from collections.abc import Mapping
from typing import NamedTuple

from rollhouse.errors import InputError
from rollhouse.ingest.batch import excerpt
from rollhouse.sample.profile import Key, Texts, Times


class Decision(NamedTuple):
    value: str = "unset"
    why: str = ""


def decimal_mark(numbers: Mapping[Key, Texts], delimiter: str) -> Decision:
    """Decide from the fields whose values are all numbers."""
    comma, point = _first(numbers, "comma_decides"), _first(numbers, "point_decides")
    doubt = _first(numbers, "comma_in_doubt")
    if comma and not (point and delimiter):
        return Decision(",", f"{comma} has a decimal comma")
    if point and not (comma and delimiter == ";"):
        return Decision(".", f"{point} has a decimal point") if comma or doubt or delimiter == ";" else Decision()
    if delimiter == ";":
        with_commas = {key: each for key, each in numbers.items() if not each.comma_decides}
        with_points = {key: each for key, each in numbers.items() if not each.point_decides}
        doubt = _first(with_commas, "comma_in_doubt") or _first(with_points, "point_in_doubt")
    if doubt:
        raise InputError(f"{doubt} may be a fraction or thousands; say --decimal-mark . or --decimal-mark ,")
    return Decision()


def date_order(times: Mapping[Key, Times]) -> Decision:
    """Decide from the fields whose values are all times, in one order or the other."""
    day, month = _first(times, "only_day_first"), _first(times, "only_month_first")
    if day and month:
        raise InputError(f"{day} starts with the day, but {month} with the month; write both one way")
    if day or month:
        return (
            Decision("dmy", f"{day} starts with the day") if day else Decision("mdy", f"{month} starts with the month")
        )
    if doubt := _first(times, "in_doubt"):
        raise InputError(f"{doubt} may start with the day or the month; say --date-order dmy or --date-order mdy")
    return Decision()


def _first(facts: Mapping[Key, Texts] | Mapping[Key, Times], example: str) -> str:
    """Describe a value that some field has as its `example`, or return ''."""
    found = ((path, getattr(facts[path, depth], example)) for path, depth in sorted(facts))
    return next((f"{excerpt(text)} in {excerpt('.'.join(path))}" for path, text in found if text), "")
