"""Bearer tokens: HS256, with `exp` and a space-separated `scope`."""

import os
import time
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollhouse.errors import InputError, SettingsError
from rollhouse.project.service_settings import SCOPES

ALGORITHM = "HS256"

# `run` says this once, in its own words.
warnings.filterwarnings("ignore", message="The HMAC key is .* bytes long")


class RefusedTokenError(Exception):
    """A token is not valid, for a reason that is in our own words."""


def secrets_file() -> Path | None:
    return Path(name) if (name := os.environ.get("ROLLHOUSE_JWT_SECRET_FILE")) else None


def secrets() -> list[str]:
    """Return the secrets that are valid now. The first signs new tokens."""
    given, path = os.environ.get("ROLLHOUSE_JWT_SECRET"), secrets_file()
    if not path:
        return [given] if given else []
    if given:
        raise SettingsError("set ROLLHOUSE_JWT_SECRET or ROLLHOUSE_JWT_SECRET_FILE, and not both")
    try:
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except (OSError, UnicodeError) as error:  # The name is not shown: it may be a secret in the wrong variable.
        reason = error.strerror if isinstance(error, OSError) else "it is not text"
        raise SettingsError(f"cannot read the file that ROLLHOUSE_JWT_SECRET_FILE names: {reason}") from None
    found = [line for line in lines if line and not line.startswith("#")]
    if not found or any(line.startswith(("-----", "ssh-", '{"')) for line in found):
        raise SettingsError(f"{path} should have a secret on each line, such as `openssl rand -hex 32` prints")
    return found


def mint(scopes: Sequence[str], lifetime: int, claims: Mapping[str, str]) -> str:
    if not (keys := secrets()):
        raise SettingsError("set ROLLHOUSE_JWT_SECRET or ROLLHOUSE_JWT_SECRET_FILE, as for `rollhouse run`")
    if unknown := [scope for scope in scopes if scope not in SCOPES]:
        raise InputError(f"there is no scope {unknown[0]!r}; the scopes are {', '.join(SCOPES)}")
    import jwt  # Not at the top, for `run` reads the secret before its sources start.

    return jwt.encode({"scope": " ".join(scopes), "exp": int(time.time()) + lifetime, **claims}, keys[0], ALGORITHM)


def claims_of(token: str, keys: Sequence[str]) -> dict[str, Any]:
    """Check that one of `keys` signed a token, and return its claims. Raises `jwt.InvalidTokenError`."""
    import jwt

    for key in keys:
        with suppress(jwt.InvalidSignatureError):
            return jwt.decode(token, key, [ALGORITHM], options={"require": ["exp"]})
    raise jwt.InvalidSignatureError("Signature verification failed")


def allows(claims: dict[str, Any], scope: str) -> bool:
    """Tell whether the claims grant `scope`. `admin` includes `read` and `write`, but not `sql` or `unmask`."""
    granted = claims.get("scope")
    enough = {scope} if scope in ("sql", "unmask") else {scope, "admin"}
    return isinstance(granted, str) and bool(enough & set(granted.split()))
