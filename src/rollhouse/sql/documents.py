"""SQL that reads JSON text with every digit. The engine's JSON functions pass numbers through 64 bits.

A long number is made a marked string before they see it, and loses its marks afterwards.
"""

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


def text_at(document: str, path: tuple[str | int, ...]) -> str:
    """The text at `path`, or NULL."""
    return unmarked(f"JSONExtract({marked(document)}, {', '.join(map(literal, path))}, 'Nullable(String)')")
