"""Bearer tokens: HS256, with `exp` and a space-separated `scope`."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from rollhouse.errors import InputError, SettingsError

SCOPES = ("read", "write", "sql", "unmask", "admin")

# `run` says this once, in its own words.
warnings.filterwarnings("ignore", message="The HMAC key is .* bytes long")


def secret() -> str | None:
    return os.environ.get("ROLLHOUSE_JWT_SECRET") or None


def mint(scopes: Sequence[str], lifetime: int, claims: Mapping[str, str]) -> str:
    if not (key := secret()):
        raise SettingsError("set ROLLHOUSE_JWT_SECRET to the secret that `rollhouse run` uses")
    if unknown := [scope for scope in scopes if scope not in SCOPES]:
        raise InputError(f"there is no scope {unknown[0]!r}; the scopes are {', '.join(SCOPES)}")
    import jwt  # Not at the top, for `run` reads the secret before its sources start.

    return jwt.encode({"scope": " ".join(scopes), "exp": int(time.time()) + lifetime, **claims}, key, "HS256")


def claims_of(token: str, key: str) -> dict[str, Any]:
    """Check a token and return its claims. Raises `jwt.InvalidTokenError`."""
    import jwt

    return jwt.decode(token, key, ["HS256"], options={"require": ["exp"]})


def allows(claims: dict[str, Any], scope: str) -> bool:
    """Tell whether the claims grant `scope`. `admin` includes `read` and `write`, but not `sql` or `unmask`."""
    granted = claims.get("scope")
    enough = {scope} if scope in ("sql", "unmask") else {scope, "admin"}
    return isinstance(granted, str) and bool(enough & set(granted.split()))
