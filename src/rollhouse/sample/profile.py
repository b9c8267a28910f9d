"""Asking the engine what the values of each field look like. Numbers and times are read as `load` reads them."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from rollhouse.ingest.convert import scalars, times
from rollhouse.ingest.convert.numbers import Separators, matches
from rollhouse.ingest.convert.rows import ANY_SIZE
from rollhouse.ingest.convert.scalars import Effort, Style
from rollhouse.sample import cells
from rollhouse.sql.engine import LocalEngine
from rollhouse.sql.quoting import literal
from rollhouse.sql.types import Type

Key = tuple[tuple[str, ...], int]
"""The path of a field, and the number of arrays around its values."""
_Facts = TypeVar("_Facts")

YEARS = (1970, 2105)
_MARKERS = ("NA", "N/A", "n/a", "na", "#N/A", "NaN", "nan", "-", "--", "?", ".")
_IS_VALUE = f"kind = 'value' AND text NOT IN {literal(_MARKERS)}"
_SIGN = r"\p{Sc}"
_SPACED_SIGN = rf"\pZ?{_SIGN}\pZ?"
_UNSIGNED = f"trimBoth(replaceRegexpOne(text, {literal(_SPACED_SIGN)}, ''))"
_NUMERIC = r"^[-+\x{2212}]?[\d.,' \x{a0}\x{202f}\x{2019}]*\d[.,]?([eE][-+]?\d+)?$"
_IS_NUMERIC = f"{_IS_VALUE} AND {matches(_UNSIGNED, _NUMERIC)}"
_ROUNDINGS = ", ".join(
    f"abs(round(number, {n}) - number) <= abs(number) * {'1e-15' if n else 0}, {n}" for n in range(9)
)
_SECOND_PLACES = "toInt64(length(extract(text, {})))".format(literal(r"(?::\d\d|^\d{9,10})[.,](\d*[1-9])"))
_EPOCH_PLACES = "length(extract(text, {})) - 10".format(literal(r"^(?:/Date.)?-?(\d{13}|\d{16}|\d{19})(?:\D|$)"))


def _sql(aggregate: str, default: Any = 0) -> Any:
    """Declare a fact, with the aggregate that finds it."""
    return field(default=default, metadata={"sql": aggregate})


def _count(condition: str) -> Any:
    return _sql(f"sumIf(n, {condition})")


def _example(condition: str) -> Any:
    return _sql(f"minIf(left(text, 100), {condition})", "")


def _shows_mark(mark: str, other: str) -> str:
    """Return SQL for whether a number can be read only with `mark` as the decimal mark."""
    any_whole = rf"[^{mark}]*[{mark}](\d\d?|\d{{4,}})([eE].*)?"
    no_thousands = rf"(\D*0?|[^{mark}]*(\d{{4}}|\d[^\d{mark}]\d{{3}}))[{mark}]\d{{3}}"
    return matches(_UNSIGNED, rf"^({any_whole}|{no_thousands}|\D*\d{{1,3}}([{other}]\d{{3}}){{2,}})$")


@dataclass(frozen=True)
class Texts:
    """What a field's values look like as text. A count is of values, and not of distinct ones."""

    place: list[int] = field(metadata={"sql": "min(place)"})
    markers: list[str] = field(metadata={"sql": f"groupUniqArrayIf(text, text IN {literal(_MARKERS)})"})
    """The words in it, such as `NA`, that stand for no value although `load` does not take them so."""
    null_words: list[str] = field(metadata={"sql": "groupUniqArrayIf(text, kind = 'missing' AND text != '')"})
    signs: list[str] = field(metadata={"sql": f"groupUniqArrayIf(extract(text, {literal(_SIGN)}), {_IS_NUMERIC})"})
    """The currency signs of its numbers, with '' for none."""
    total: int = _sql("sum(n)")
    values: int = _count(_IS_VALUE)
    """Those that are neither missing, a marker, an array nor an object. The counts below are of these."""
    arrays: int = _count("kind = 'array'")
    objects: int = _count("kind = 'object'")
    distinct: int = _sql("uniqIf(text, kind = 'value')")
    longest: int = _sql("max(lengthUTF8(text))")
    shortest: int = _sql(f"minIf(lengthUTF8(text), {_IS_VALUE})")
    booleans: int = _count(f"{_IS_VALUE} AND isNotNull(truth)")
    truths: int = _sql(f"uniqIf(truth, {_IS_VALUE})")
    true_or_false: int = _count("lower(text) IN ('true', 'false')")
    uuids: int = _count("length(text) = 36 AND isNotNull(toUUIDOrNull(text))")
    ipv4: int = _count("isIPv4String(text)")
    ipv6: int = _count("isIPv6String(text)")
    numeric: int = _count(_IS_NUMERIC)
    """Those that are made of digits and separators."""
    not_numeric: str = _example(f"{_IS_VALUE} AND NOT ({_IS_NUMERIC})")
    padded: str = _example(matches("text", r"^0\d"))
    with_plus: int = _count("startsWith(text, '+')")
    comma_decides: str = _example(_shows_mark(",", "."))
    point_decides: str = _example(_shows_mark(".", ","))
    comma_in_doubt: str = _example(matches(_UNSIGNED, r"^\D*[1-9]\d{0,2},\d{3}$"))
    point_in_doubt: str = _example(matches(_UNSIGNED, r"^\D*[1-9]\d{0,2}\.\d{3}$"))


@dataclass(frozen=True)
class Numbers:
    """What a field's values are as numbers."""

    count: int = _count("isNotNull(number)")
    unreadable: str = _example("isNull(number)")
    lowest: float = _sql("ifNull(min(number), 0)")
    highest: float = _sql("ifNull(max(number), 0)")
    places: int = _sql(f"ifNull(max(multiIf({_ROUNDINGS}, 99)), 0)")
    """The most decimal places that one needs, apart from the noise of floating point. 99 for more than eight."""
    with_point: int = _count(matches(_UNSIGNED, r"[.,]0{1,2}$|[eE]"))
    """Those that are written as fractions, even if they are whole."""
    plain: int = _count(f"isNotNull(toFloat64OrNull({_UNSIGNED})) AND toFloat64OrZero({_UNSIGNED}) = ifNull(number, 0)")
    """Those that ClickHouse's own functions read right."""


@dataclass(frozen=True)
class Times:
    """What a field's values are as dates and times."""

    day_first: int = _count("isNotNull(dmy)")
    month_first: int = _count("isNotNull(mdy)")
    unaided: int = _count("isNotNull(unset)")
    """Those that can be read without `date_order`."""
    only_day_first: str = _example("isNotNull(dmy) AND isNull(mdy)")
    only_month_first: str = _example("isNotNull(mdy) AND isNull(dmy)")
    in_doubt: str = _example("isNull(unset)")
    unreadable: str = _example("isNull(moment)")
    first_year: int = _sql("ifNull(toYear(min(moment)), 0)")
    last_year: int = _sql("ifNull(toYear(max(moment)), 0)")
    with_clock: int = _count(matches("text", r"(?i)\d:\d|\d ?[ap]m|\d{8}[t _-]\d{4}|\d{4} \d\d?\.|^-?\d{9}|^/Date"))
    with_offset: int = _count(matches("text", r"(?i):\d\d.*(z|utc|gmt|[+-]\d\d)"))
    bare_numbers: int = _count("isNotNull(toFloat64OrNull(text))")
    like_versions: int = _count(matches("text", r"^\d\d?[-. ]\d\d?[-. ]\d\d$"))
    places: int = _sql(f"max(greatest({_SECOND_PLACES}, {_EPOCH_PLACES}))")
    """The most digits after the seconds."""

    @property
    def fit_buckets(self) -> bool:
        """Whether they lie in the years that Date, DateTime and a dataset's buckets all hold."""
        return self.first_year >= YEARS[0] and self.last_year <= YEARS[1]


def of_texts(engine: LocalEngine) -> dict[Key, Texts]:
    truth = scalars.read_or_null(Type("Bool"), "text", _style())
    return _ask(engine, Texts, f"SELECT *, {truth} AS truth FROM {cells.TABLE}")


def of_numbers(engine: LocalEngine, keys: Collection[Key], separators: Separators) -> dict[Key, Numbers]:
    number = scalars.read_or_null(Type("Float64"), "unsigned", _style(separators))
    values = f"SELECT *, {_UNSIGNED} AS unsigned FROM {_values(keys)}"
    return _ask(engine, Numbers, f"SELECT *, {number} AS number FROM ({values})") if keys else {}


def of_times(engine: LocalEngine, keys: Collection[Key]) -> dict[Key, Times]:
    """Return the facts of those fields whose first few values are mostly times. Reading all spellings is slow."""

    def moment(order: str) -> str:
        return scalars.read_or_null(Type("DateTime64", (), (6, "UTC")), "text", _style(order=order))

    if not keys:
        return {}
    may_be_time = f"isNotNull({moment('dmy')}) OR {matches('text', '^' + times.AMBIGUOUS)}"
    few = f"SELECT * FROM {_values(keys)} LIMIT 20 BY path, depth"
    likely = engine.rows(f"SELECT path, depth FROM ({few}) GROUP BY ALL HAVING avg({may_be_time}) >= 0.5")
    if not likely:
        return {}
    values = _values([(tuple(path), depth) for path, depth in likely])
    has_order = matches("text", r"(^|\D)\d\d?[-/. ]+\d\d?[-/., ]+\d\d") + " AND NOT " + matches("text", r"^\d{4}\D")
    if engine.value(f"SELECT countIf({has_order}) FROM {values}"):
        read = ", ".join(f"{moment(order)} AS {order}" for order in ("unset", "dmy", "mdy"))
    else:
        read = f"{moment('unset')} AS unset, unset AS dmy, unset AS mdy"
    return _ask(engine, Times, f"SELECT *, coalesce(dmy, mdy) AS moment FROM (SELECT *, {read} FROM {values})")


def _style(separators: Separators | None = None, order: str = "unset") -> Style:
    return Style(separators or Separators(), order, Effort.ALL)


def _values(keys: Collection[Key]) -> str:
    wanted = literal([(list(path), depth) for path, depth in keys])
    return f"(SELECT * FROM {cells.TABLE} WHERE {_IS_VALUE} AND (path, depth) IN {wanted})"


def _ask(engine: LocalEngine, facts: type[_Facts], source: str) -> dict[Key, _Facts]:
    aggregates = ", ".join(each.metadata["sql"] for each in fields(facts))  # type: ignore[arg-type]
    rows = engine.rows(
        f"SELECT path, depth, {aggregates} FROM ({source}) GROUP BY path, depth SETTINGS {cells.FRUGAL}, {ANY_SIZE}"
    )
    return {(tuple(path), depth): facts(*values) for path, depth, *values in rows}


def members(texts: Mapping[Key, Texts], path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """Yield the paths of the members of the object at `path`, in the order in which they first appear."""
    inside = [(each.place, inner) for (inner, depth), each in texts.items() if inner[:-1] == path and not depth]
    return (inner for _, inner in sorted(inside))
