"""SQL that reads JSON text with every digit. The engine's JSON functions pass numbers through 64 bits.

A long number is made a marked string before they see it, and loses its marks afterwards.
"""

from collections import defaultdict
from collections.abc import Sequence

from rollhouse.sql.text import literal

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # Noncharacters, which Unicode keeps for a program's own use.
_STRING_OR_LONG_NUMBER = r'("(?:[^"\\]|\\.)*")|(-?[0-9][0-9.]{15}[0-9.eE+-]*|-?[0-9][0-9.]*[eE][+-]?[0-9]{3,})'


def marked(document: str) -> str:
    has_one = f"match({document}, '[0-9.]{{16}}|[0-9][eE][+-]?[0-9]{{3}}')"
    wrapped = f"""replaceRegexpAll({document}, {literal(_STRING_OR_LONG_NUMBER)}, '\\\\1"{_OPEN}\\\\2{_CLOSE}"')"""
    return f"""if({has_one}, replaceAll({wrapped}, '"{_OPEN}{_CLOSE}"', ''), {document})"""


def unmarked(text: str) -> str:
    """A scalar or a document that was extracted from a `marked` one."""
    return f"""replaceRegexpAll({text}, '"?{_OPEN}|{_CLOSE}"?', '')"""


def text_at(document: str, name: str) -> str:
    """The text of a member, or NULL. `name` is SQL."""
    return unmarked(f"JSONExtract({marked(document)}, {name}, 'Nullable(String)')")


class Paths:
    """Reads many paths inside the same documents, so that each object is parsed, and planned, once."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._layers: defaultdict[int, list[str]] = defaultdict(list)

    def text_at(self, document: str, path: Sequence[str]) -> str:
        """The text at `path`, or NULL, over `around`. A number in the path counts array elements from 0."""
        text = marked(document)
        for depth, step in enumerate(path):
            type = "Array(Nullable(String))" if step.isdecimal() else "Map(String, Nullable(String))"
            container = f"JSONExtract(ifNull({text}, ''), '{type}')"
            if container not in self._names:
                self._names[container] = f"__p{len(self._names)}"
                self._layers[depth].append(f"{container} AS {self._names[container]}")
            text = f"{self._names[container]}[{int(step) + 1 if step.isdecimal() else literal(step)}]"
        return unmarked(text)

    def around(self) -> tuple[str, str]:
        """What goes before and after a table to give it the columns that the texts need."""
        layers = (f"(SELECT *, {', '.join(self._layers[depth])} FROM " for depth in sorted(self._layers, reverse=True))
        return "".join(layers), ")" * len(self._layers)
