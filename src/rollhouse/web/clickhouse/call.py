"""What a client has sent: who it is, its options, and the text of its statement."""

import base64
import re
import uuid
from contextlib import suppress
from dataclasses import dataclass
from email import message_from_bytes
from urllib.parse import parse_qsl

from fastapi import HTTPException, Request

from rollhouse.errors import EngineError
from rollhouse.query.client_sql.inserts import SentText
from rollhouse.query.client_sql.settings import is_on
from rollhouse.query.client_sql.statements import Options
from rollhouse.query.scope import Caller
from rollhouse.sql.quoting import escape_bytes
from rollhouse.web import tokens
from rollhouse.web.clickhouse import compression
from rollhouse.web.guard import caller_with, refuse_foreign, verified
from rollhouse.web.limits import Body
from rollhouse.web.token_checker import TokenChecker

_NOT_SETTINGS = {
    *("query", "database", "default_format", "query_id", "user", "password", "quota_key", "stacktrace"),
    *("session_id", "session_timeout", "session_check", "close_session", "compress", "decompress", "buffer_size"),
    *("wait_end_of_query", "client_protocol_version"),
}


@dataclass(frozen=True)
class Rights:
    caller: Caller
    may_write: bool = True
    why_not_read: str = ""


class Call:
    def __init__(self, request: Request) -> None:
        self.request = request
        url = request.scope["query_string"].decode(errors="surrogateescape")
        self.arguments = dict(parse_qsl(url, keep_blank_values=True, errors="surrogateescape"))
        given = self.arguments.get("query_id") or request.headers.get("x-clickhouse-query-id")
        self.id = re.sub(r"[^ -~]", "_", given).strip() if given else str(uuid.uuid4())

    def is_on(self, name: str, default: bool = False) -> bool:
        return is_on(self.arguments.get(name, default))

    async def rights(self, checker: TokenChecker, origins: list[str]) -> Rights:
        """Where tokens are needed, the password is a token, and the user's name does not matter."""
        if not checker.is_on:
            refuse_foreign(self.request, origins)
            # A page sends no Origin with a GET for a script or an image, and here a GET runs a query.
            if "origin" not in self.request.headers and self.request.headers.get("sec-fetch-site", "").endswith(
                "-site"
            ):
                raise HTTPException(403, "without ROLLHOUSE_JWT_SECRET, only local programs are served")
            return Rights(Caller())
        if not (token := self._password()):
            raise EngineError("send a token from `rollhouse token` as the password", "REQUIRED_PASSWORD")
        caller = caller_with(claims := await verified(token, checker))
        why_not_read = "" if tokens.allows(claims, "sql") else "the token lacks the scope sql"
        if caller.claims:
            why_not_read = f"SQL sees all rows, so a token with the claim {next(iter(caller.claims))} cannot read here"
        if why_not_read and not tokens.allows(claims, "write"):
            raise HTTPException(403, why_not_read)
        return Rights(caller, tokens.allows(claims, "write"), why_not_read)

    async def text(self, body: Body) -> SentText:
        headers = self.request.headers
        await body.receive(self.request)
        if body.data and (encoding := headers.get("content-encoding", "identity").lower()) != "identity":
            if encoding not in compression.UNPACKERS:
                raise EngineError(f"Content-Encoding can be {', '.join(compression.UNPACKERS)}", "NOT_IMPLEMENTED")
            await body.unpack(encoding, compression.UNPACKERS[encoding])
        if self.is_on("decompress"):
            await body.unpack("for decompress=1", compression.unpack_blocks)
        data, body.data = body.data, b""
        if headers.get("content-type", "").startswith("multipart/form-data"):
            self.arguments |= _form_fields(headers["content-type"], data, body.free * 4)
            data = b""
        start = self.arguments.get("query", "").encode(errors="surrogateescape")
        return SentText(start.rstrip() + b"\n" if start and data else start, data)

    @property
    def options(self) -> Options:
        arguments, headers = self.arguments, self.request.headers
        if not re.fullmatch(r"[0-9]{1,9}", revision := arguments.get("client_protocol_version", "0")):
            raise HTTPException(400, "client_protocol_version must be a number")
        parameters = {name: value for name, value in arguments.items() if name.startswith("param_")}
        return Options(
            arguments.get("database") or headers.get("x-clickhouse-database"),
            arguments.get("default_format") or headers.get("x-clickhouse-format") or Options.format,
            {name: value for name, value in arguments.items() if name not in _NOT_SETTINGS and name not in parameters},
            {name.removeprefix("param_"): escape_bytes(value) for name, value in parameters.items()},
            int(revision),
        )

    def _password(self) -> str | None:
        headers = self.request.headers
        scheme, _, login = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                return base64.b64decode(login).decode().rpartition(":")[2]
        return (
            login if scheme.lower() == "bearer" else headers.get("x-clickhouse-key") or self.arguments.get("password")
        )


def _form_fields(content_type: str, data: bytes, most: int) -> dict[str, str]:
    """Clients send long parameters as a form."""
    if len(data) > most:
        raise HTTPException(413, f"a form has at most {most >> 20} MiB")
    fields = {}
    for part in message_from_bytes(f"Content-Type: {content_type}\n\n".encode("latin-1") + data).walk():
        if part.get_filename() is not None:
            raise EngineError("Rollhouse takes no external tables; send the values as a parameter", "NOT_IMPLEMENTED")
        if isinstance(value := part.get_payload(decode=True), bytes):
            fields[str(part.get_param("name", "", "content-disposition"))] = value.decode(errors="surrogateescape")
    return fields
