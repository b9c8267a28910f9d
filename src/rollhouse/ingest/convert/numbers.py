"""SQL that reads a number from text, or gives NULL. ClickHouse's own casts wrap and truncate."""

from dataclasses import dataclass

from rollhouse.sql.quoting import literal
from rollhouse.sql.types import Type

_NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$"
_HEAD = r"^-?[1-9]\d{0,2}"
_SPACE = "[ '\u2019\u00a0\u202f]"


@dataclass(frozen=True)
class Separators:
    """The decimal and thousands separators, which decide how a number with one comma or one point is read."""

    comma: bool = False
    """A comma may be the decimal mark."""
    group: str = ""
    """The thousands separator, if it is known."""
    likely_comma: bool = False
    """The text comes from a locale that writes decimal commas, as a file with semicolons does."""

    @classmethod
    def of(cls, mark: str, delimiter: str) -> "Separators":
        """Return the separators for the setting `decimal_mark`, in cells with a `delimiter` or else in JSON."""
        # In JSON a point is always the decimal mark, for bare numbers arrive as text too.
        group = {".": ",", ",": "." if delimiter else ""}.get(mark, "")
        return cls(mark == "," or (bool(delimiter) and mark == "unset"), group, mark == "," or delimiter == ";")

    @property
    def in_json(self) -> "Separators":
        """The separators of the numbers in JSON that is inside such a cell."""
        return Separators(True, "", True) if self.group == "." else Separators(group=self.group)


def let(name: str, value: str, body: str) -> str:
    """Return `body` with `name` bound to `value`. Unlike an alias, this keeps the engine's query tree small."""
    return f"arrayMap({name} -> {body}, [{value}])[1]"


def matches(text: str, pattern: str) -> str:
    return f"match({text}, {literal(pattern)})"


def read_number(type: Type, text: str, separators: Separators, *, thorough: bool) -> str:
    """Return SQL that reads a number: as ClickHouse prints it, or in any spelling if `thorough`."""
    quick, slow = (_integer if type.is_integer else _decimal if type.is_decimal else _float)(type, text)
    slow = let("n", let("s", _trimmed(text), _without_grouping("s", type, separators)), slow)
    if separators.group == "." or (separators.likely_comma and type.is_integer and not separators.group):
        return f"if(position({text}, '.') = 0 AND isNotNull({quick}), {quick}, {slow})"
    return f"if(isNotNull({quick}), {quick}, {slow})" if thorough else quick


def same_digits(one: str, other: str) -> str:
    """Return SQL for whether two texts of nearly the same number have the same significant digits."""
    return f"{_digits(one)} = {_digits(other)}"


def is_a_double(text: str) -> str:
    """Return SQL for whether a Float64 keeps every digit of the JSON number `text`, as of `0.10000000000000001`."""
    exact = _digits("toDecimalString(if(abs(__double) < 1e59, __double, 0), 60)")
    rounded = f"intDiv(toUInt64OrZero(left(rightPad({exact}, 18, '0'), length(__digits) + 1)) + 5, 10)"
    is_rounded = f"length(__digits) BETWEEN 1 AND 17 AND toString({rounded}) = __digits"
    body = f"isFinite(__double) AND (__digits = {_digits('toString(__double)')} OR ({is_rounded}))"
    return f"arrayAll((__double, __digits) -> {body}, [toFloat64OrZero({text})], [{_digits(text)}])"


def _digits(text: str) -> str:
    return f"trimBoth(replaceRegexpAll({text}, '[eE].*|[-.]', ''), '0')"


def _integer(type: Type, text: str) -> tuple[str, str]:
    def exact(digits: str) -> str:
        return f"if(toString(to{type.name}OrZero({digits})) = {digits}, to{type.name}OrZero({digits}), NULL)"

    plain = f"replaceRegexpOne(n, {literal(r'^(?:-?(0)+|(-?)0*([1-9][0-9]*))(?:[.]0*)?$')}, '\\\\1\\\\2\\\\3')"
    scientific = matches("n", r"^-?\d{1,20}(\.\d{1,20})?[eE](\+?\d\d?|-0?\d)$")
    digits = f"if({scientific}, ifNull(toString(toDecimal256OrNull(n, 30)), ''), {plain})"
    return exact(text), let("d", f"transform(lower(n), ['true', 'false'], ['1', '0'], {digits})", exact("d"))


def _decimal(type: Type, text: str) -> tuple[str, str]:
    precision, scale = (int(str(part)) for part in type.parameters)
    width = 32 if precision <= 9 else 64 if precision <= 18 else 128 if precision <= 38 else 256
    whole = rf"\d{{1,{precision - scale}}}" if precision > scale else "0"
    pattern = f"^-?{whole}" + (rf"(\.\d{{1,{scale}}})?$" if scale else "$")

    def exact(digits: str) -> str:
        return f"if({matches(digits, pattern)}, toDecimal{width}OrNull({digits}, {scale}), NULL)"

    # Parsing drops the digits past one extra place, and that place decides a round half away from zero.
    rounded = f"toString(round(toDecimal256OrNull(n, {min(scale + 1, 76)}), {scale}))"
    return exact(text), let("d", f"if({matches('n', _NUMBER)}, ifNull({rounded}, ''), '')", exact("d"))


def _float(type: Type, text: str) -> tuple[str, str]:
    def finite(digits: str) -> str:
        value = f"to{type.name}OrNull({digits})"
        return f"if({matches(digits, _NUMBER)} AND isFinite(toFloat64({value})), {value}, NULL)"

    named = matches("n", r"(?i)^-?(nan|inf(inity)?)$")
    return finite(text), f"if({named}, to{type.name}OrNull(n), {finite('n')})"


def _trimmed(text: str) -> str:
    edges = literal("^[\\s\u00a0]*\\+?|[\\s\u00a0]+$")
    return f"replaceAll(replaceRegexpAll({text}, {edges}, ''), '\u2212', '-')"


def _without_grouping(text: str, type: Type, separators: Separators) -> str:
    """Return SQL for `text` with a decimal point and no thousands separators, or '' if it is ambiguous."""
    english, continental = (
        f"replaceAll({text}, ',', '')",
        f"replaceAll(replaceAll({text}, '.', ''), ',', '.')",
    )
    undecided = separators.likely_comma and type.is_integer
    one_comma = english if separators.group == "," else ""
    if separators.group == "." or (separators.likely_comma and not separators.group and not undecided):
        one_comma = continental
    one_point = continental if separators.group == "." else "" if undecided and not separators.group else text
    cases = {
        rf"{_HEAD}({_SPACE}\d{{3}})+([.,]\d+)?$": (
            f"replaceAll(replaceRegexpAll({text}, {literal(_SPACE)}, ''), ',', '.')"
        ),
        rf"{_HEAD}((,\d{{3}})+\.\d+|(,\d{{3}}){{2,}})$": english,
        rf"{_HEAD}((\.\d{{3}})+,\d+|(\.\d{{3}}){{2,}})$": continental,
        rf"{_HEAD},\d{{3}}$": one_comma,
        rf"{_HEAD}\.\d{{3}}$": one_point,
        r"^-?\d*,\d+([eE][+-]?\d+)?$": continental if separators.comma else "",
    }
    branches = ", ".join(f"{matches(text, pattern)}, {result or literal('')}" for pattern, result in cases.items())
    return f"multiIf({branches}, {text})"
