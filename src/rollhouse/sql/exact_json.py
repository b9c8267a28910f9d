"""Build SQL that reads JSON text without losing digits.

The engine's JSON functions pass numbers through 64 bits. So each long number is wrapped in quotes and marker characters
before they see it, and unwrapped afterwards. The arguments and results here are SQL expressions.
"""

from collections import defaultdict
from collections.abc import Sequence

from rollhouse.sql.quoting import literal

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # Noncharacters, which Unicode keeps for a program's own use.
_STRING = r'("(?:[^"\\]|\\.)*")'
_STRING_OF_BYTES = r'("(?:\\\C|\C)*?")'
_LONG_NUMBER = r"(-?[0-9][0-9.]{15}[0-9.eE+-]*|-?[0-9][0-9.]*[eE][+-]?[0-9]{3,})"
_LONG_NUMBER_OR_FRACTION = r"(-?[0-9]{16}[0-9.eE+-]*|-?[0-9]+[.eE][0-9.eE+-]*)"
_MARKED = f"{_OPEN}([0-9.eE+-]+){_CLOSE}"
_TOKEN = r"""(?s)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\w+|."""
_AS_JSON = {"(": "[", ")": "]", "NULL": "null", "None": "null", "True": "true", "False": "false"} | {
    word: f'"{word}"' for word in ("nan", "inf", "-inf")
}


def marked(document: str, *, fractions: bool = False, binary: bool = False) -> str:
    """Return SQL that turns each long number in `document` into a marked string.

    With `fractions`, it also marks numbers such as `1.0`, which the engine would rewrite as `1`. With `binary`,
    the strings need not be UTF-8.
    """
    sign, number = "[0-9.]{16}|[0-9][eE][+-]?[0-9]{3}", _LONG_NUMBER
    if fractions:
        sign, number = "[0-9]{16}|[0-9][.eE]", _LONG_NUMBER_OR_FRACTION
    string = _STRING_OF_BYTES if binary else _STRING
    wrapped = f"""replaceRegexpAll({document}, {literal(f"{string}|{number}")}, '\\\\1"{_OPEN}\\\\2{_CLOSE}"')"""
    return f"""if(match({document}, '{sign}'), replaceAll({wrapped}, '"{_OPEN}{_CLOSE}"', ''), {document})"""


def unmarked(text: str) -> str:
    """Return SQL that restores the numbers in a scalar or a document that was extracted from a `marked` one."""
    return f"""replaceRegexpAll({text}, '"?{_MARKED}"?', '\\\\1')"""


def marked_if_long(document: str) -> str:
    """Like `marked`, but quicker for a document whose long numbers are integers that 64 bits hold."""
    return f"if({_may_lose_digits(document)}, {marked(document)}, {document})"


def unmarked_if_any(text: str) -> str:
    """Like `unmarked`, but quicker for a text that has no marks."""
    return f"if(position({text}, '{_OPEN}') > 0, {unmarked(text)}, {text})"


def members(document: str) -> str:
    """Return SQL for an array of the name and the JSON of each member of an object."""
    restored = (
        f"arrayMap(__member -> (__member.1, {unmarked('__member.2')}), JSONExtractKeysAndValuesRaw({marked(document)}))"
    )
    return f"if({_may_lose_digits(document)}, {restored}, JSONExtractKeysAndValuesRaw({document}))"


def raw_members(document: str) -> str:
    """Return SQL for a Map from the name of each member of an object to its JSON. It is empty for other values."""
    return f"CAST(JSONExtractKeysAndValuesRaw({document}), 'Map(String, String)')"


def _may_lose_digits(document: str) -> str:
    return f"match({document}, '[0-9]{{20}}|[0-9][.][0-9]{{8}}|[0-9]{{8}}[.][0-9]')"


def marked_numbers(document: str) -> str:
    """Return SQL for an array of the marked numbers in `document`, as they were written."""
    return f"extractAll({document}, '{_MARKED}')"


def text_at(document: str, name: str) -> str:
    """Return SQL for the text of the member `name`, or NULL. Deployed views contain this SQL, so it must not change."""
    member = f"JSONExtract({marked(document)}, {name}, 'Nullable(String)')"
    return f"""replaceRegexpAll({member}, '"?{_OPEN}|{_CLOSE}"?', '')"""


def text_of(json: str) -> str:
    """Return SQL for the text of a JSON value: a string loses its quotes, and `null` or no value gives NULL."""
    return f"""multiIf({json} IN ('', 'null'), NULL, startsWith({json}, '"'), JSONExtractString({json}), {json})"""


def string_fields(document: str) -> str:
    """Return SQL for an array of the names of those members of an object that are strings."""
    is_string = f"""startsWith(__member.2, '"') AND NOT match(__member.2, '^"{_MARKED}"$')"""
    return f"arrayFilter(__member -> {is_string}, JSONExtractKeysAndValuesRaw({marked(document)})).1"


def from_literal(text: str) -> str:
    """Return SQL that converts a ClickHouse or Python literal, such as `[('a', NULL)]`, to JSON. JSON is left alone."""
    inside = "replaceRegexpAll(substring(__token, 2, length(__token) - 2), {}, {})".format(
        literal(r"""\\(')|(\\.)"""), literal(r"\1\2")
    )
    string = f"""'"' || replaceAll({inside}, '"', '\\\\"') || '"'"""
    word = f"transform(__token, {literal([*_AS_JSON])}, {literal([*_AS_JSON.values()])}, __token)"
    token = f"if(length(__token) > 1 AND startsWith(__token, '\\''), {string}, {word})"
    rewritten = f"arrayStringConcat(arrayMap(__token -> {token}, extractAll({text}, {literal(_TOKEN)})))"
    return f"if(isValidJSON({text}), {text}, {rewritten})"


class Paths:
    """Builds SQL that reads many paths in the same documents, and has each object parsed and planned only once."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._layers: defaultdict[int, list[str]] = defaultdict(list)

    def text_at(self, document: str, path: Sequence[str], *, as_json: bool = False) -> str:
        """Return SQL for the text at `path`, or NULL. Select it from a table that is wrapped in `around()`.

        A number in the path is an array index, from 0. With `as_json`, a string keeps its quotes.
        """
        text = marked(document, fractions=as_json)
        for depth, step in enumerate(path):
            type = "Array(Nullable(String))" if step.isdecimal() else "Map(String, Nullable(String))"
            container = f"JSONExtract(ifNull({text}, ''), '{type}')"
            if as_json and depth == len(path) - 1:
                pairs = raw_members(f"ifNull({text}, '')")
                container = f"JSONExtractArrayRaw(ifNull({text}, ''))" if step.isdecimal() else pairs
            text = f"{self._named(container, depth)}[{int(step) + 1 if step.isdecimal() else literal(step)}]"
        return f"nullIf(nullIf({unmarked(text)}, ''), 'null')" if as_json else unmarked(text)

    def member_at(self, document: str, path: Sequence[str], *, as_json: bool = False) -> str:
        """Like `text_at`, but each step is the key of an object: no index, and no key of JSON inside a string."""
        json = marked(document, fractions=as_json, binary=True)
        for depth, step in enumerate(path):
            json = f"{self._named(raw_members(json), depth)}[{literal(step)}]"
        return f"nullIf(nullIf({unmarked(json)}, ''), 'null')" if as_json else unmarked_if_any(text_of(json))

    def _named(self, container: str, depth: int) -> str:
        if container not in self._names:
            self._names[container] = f"__p{len(self._names)}"
            self._layers[depth].append(f"{container} AS {self._names[container]}")
        return self._names[container]

    def around(self) -> tuple[str, str]:
        """Return the SQL to put before and after a table, which adds the columns that `text_at` has referred to."""
        layers = (f"(SELECT *, {', '.join(self._layers[depth])} FROM " for depth in sorted(self._layers, reverse=True))
        return "".join(layers), ")" * len(self._layers)
