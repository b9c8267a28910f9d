"""Hide passwords and keys in SQL, and compare with SQL in which a server has hidden them.

This goes by patterns, not by the parser, because error messages quote fragments of statements.
"""

import re

HIDDEN = "[HIDDEN]"

_NAMED = re.compile(r"((?:password|secret|token(?!izer))\w*\\?'?\s*=?\s*\\?')(?:[^'\\]|\\[^']|'')+", re.IGNORECASE)
_IN_URL = re.compile(r"(://[^/:@\s]*:)[^/@\s]+@")
_TOKEN = re.compile(r"'(?:[^'\\]|\\.)*'?|`(?:[^`\\]|\\.)*`|[(),]", re.DOTALL)
# Table engines and functions that take a secret by position, by how many of their first arguments are safe to show.
_SHOWN_ARGUMENTS = {
    4: r"mysql|(?:materialized)?postgresql|mongodb",
    1: r"s3\w*|gcs|oss|cosn|deltalake\w*|iceberg\w*|hudi\w*|paimon\w*|redis|remote\w*|arrowflight|ytsaurus"
    r"|encrypt|(?:try)?decrypt|aes_(?:en|de)crypt_mysql|hmac",
    0: r"azure\w*|[jo]dbc|headers",
}


def hide_secrets(text: str) -> str:
    """Return `text` with every password and key that it may quote replaced.

    >>> hide_secrets("mysql('db:3306', 'shop', 'orders', 'reader', 'swordfish')")
    "mysql('db:3306', 'shop', 'orders', 'reader', '[HIDDEN]')"
    """
    for shown, names in _SHOWN_ARGUMENTS.items():
        for call in reversed([*re.finditer(rf"\b(?:{names})\(", text, re.IGNORECASE)]):
            text = text[: call.end()] + _hide_arguments(text[call.end() :], shown)
    return _IN_URL.sub(rf"\1{HIDDEN}@", _NAMED.sub(rf"\1{HIDDEN}", text))


def restore_secrets(hidden: str, original: str) -> str:
    """Put the named passwords of the `original` statement back into the one that a server shows."""
    secrets = (found[0].removeprefix(found[1]) for found in _NAMED.finditer(original))
    return _NAMED.sub(lambda found: found[1] + next(secrets, HIDDEN), hidden)


def may_stand_for(hidden: str, whole: str) -> bool:
    """Tell whether `hidden` has hidden secrets, and equals `whole` apart from them."""
    pieces = " ".join(hidden.split()).split(HIDDEN)
    pattern = r"(?:[^'\\]|\\.)*".join(map(re.escape, pieces))
    return len(pieces) > 1 and bool(re.fullmatch(pattern, " ".join(whole.split())))


def _hide_arguments(rest: str, shown: int) -> str:
    """Hide the strings in a call's arguments, except in the first `shown`. `rest` starts after the parenthesis."""
    pieces, copied, depth = [], 0, 0
    for token in _TOKEN.finditer(rest):
        depth += (token[0] == "(") - (token[0] == ")")
        shown -= token[0] == "," and depth == 0
        if depth < 0:
            break
        if token[0][0] == "'" and shown <= 0:
            pieces += [rest[copied : token.start()], f"'{HIDDEN}'"]
            copied = token.end()
    return "".join([*pieces, rest[copied:]])
