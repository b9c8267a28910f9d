"""The server engine: a ClickHouse server, reached over HTTP."""

import gzip
import io
import ipaddress
import logging
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote, urlsplit

from rollhouse.errors import EngineError, SettingsError, WarehouseError
from rollhouse.retry import retry
from rollhouse.sql.engine import NARROW_YEARS, SETTINGS, USER_SETTINGS, Engine, engine_error
from rollhouse.sql.faults import UNANSWERED, is_transient
from rollhouse.sql.logins import Login
from rollhouse.sql.quoting import literal, quote
from rollhouse.sql.secrets import HIDDEN, hide_secrets
from rollhouse.sql.stream import Reading, Stream
from rollhouse.targets.embedded.engine import Embedded

_PRUNES_AFTER_FINAL = (26, 11)
OLDEST = (25, 3)

_T = TypeVar("_T")
_SERVER_SETTINGS = {
    **SETTINGS,
    "distributed_ddl_output_mode": "throw",
    "distributed_foreground_insert": 1,
    "deduplicate_insert": "disable",
    "insert_deduplicate": 0,
    "log_comment": "rollhouse",
    "skip_unavailable_shards": 0,
    "use_query_cache": 0,
}
# 25.5 answers `min(time)` from a part's bounds, which still take in the rows that a TTL has deleted.
_BEFORE_25_8 = {"optimize_use_implicit_projections": 0}
_REPEATABLE = re.compile(
    r"[\s(]*(SELECT|WITH|DESCRIBE|EXISTS|SHOW|EXPLAIN|SYSTEM|OPTIMIZE|TRUNCATE|KILL|CREATE|DROP \w+ IF EXISTS)\b", re.I
)
_NOT_RUN = ("TOO_MANY_SIMULTANEOUS_QUERIES", "QUERY_WITH_SAME_ID_IS_ALREADY_RUNNING")
REFUSALS = ("AUTHENTICATION_FAILED", "REQUIRED_PASSWORD", "UNKNOWN_USER", "WRONG_PASSWORD", "IP_ADDRESS_NOT_ALLOWED")
_WRITING = (
    *("CREATE DATABASE", "DROP DATABASE", "CREATE TABLE", "DROP TABLE", "CREATE VIEW", "DROP VIEW"),
    *("SELECT", "INSERT", "ALTER TABLE", "ALTER VIEW", "TRUNCATE", "OPTIMIZE"),
)

# Its warnings quote the URL of each request that fails, and Rollhouse reports those itself.
logging.getLogger("clickhouse_connect").setLevel(logging.ERROR)
logging.getLogger("urllib3").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Address:
    url: str = field(repr=False)
    password: str | None = field(repr=False)
    ca_cert: Path | None
    timeout: float
    retry_seconds: float
    """Seconds for which a request that may succeed later is tried again."""


class Server(Engine):
    """A client that repeats a statement which got no answer, if that does no harm.

    After any other statement that got none, the caller has to find out what happened.
    """

    def __init__(self, address: Address, directory: Path) -> None:
        """Connect, and start the local engine in `directory`."""
        self.retry_seconds = address.retry_seconds
        self.unanswered = 0
        """Counts the requests that got no answer, and so may yet take effect."""
        self._connect(address)
        try:
            self.local = Embedded(directory, timezone=self.timezone, fsync=False)
        except BaseException:
            self._client.close()
            raise
        self.parser = self.local.parser

    def close(self) -> None:
        self._client.close()
        self.local.close()

    def output(
        self, sql: str, format: str, parameters: Mapping[str, str] = {}, settings: Mapping[str, object] = {}
    ) -> bytes:
        return self._send(f"{sql}\nFORMAT {format}", self._defaults | self._allowed(settings), parameters)

    def output_for_user(self, sql: str, format: str, database: str, settings: Mapping[str, object] = {}) -> bytes:
        chosen, output = self._user_defaults | self._allowed(settings) | {"database": database}, b""
        for _, statement in self.parser.split(sql):
            if re.match(r"(SET|USE)\b", statement, re.IGNORECASE):
                raise EngineError(
                    "on a server, write SETTINGS and full names in the statement itself", "UNSUPPORTED_METHOD"
                )
            is_reading = self.local.is_read_only(statement)
            with_format = f"{statement}\nFORMAT {format}"
            text = with_format if is_reading and self.parser.is_valid(with_format) else statement
            is_rehearsal = format == "Null" and statement.upper().startswith("CREATE")
            output += self._send(text, chosen, is_repeatable=is_reading or is_rehearsal)
        return output

    def stream(self, reading: Reading) -> Stream:
        from rollhouse.targets.server.stream import ServerStream

        transport, headers = self._transport()
        chosen = self._user_defaults | self._allowed(reading.settings) | transport | {"database": reading.database}
        chosen |= {"client_protocol_version": reading.revision} if reading.revision else {}
        sql, bound = f"{reading.sql}\nFORMAT {quote(reading.format)}", _bound(reading.parameters)

        def request(id: str) -> Any:
            return self._client.raw_stream(sql, bound, chosen | {"query_id": id}, transport_settings=headers)

        return ServerStream(self, lambda id: self._attempt(request, id))

    def execute(self, sql: str, *, query_id: str | None = None, settings: Mapping[str, object] = {}) -> None:
        """Run statements. A `query_id` says that a repeat does no harm, and keeps two from running at once."""
        for statement in [text for _, text in self.parser.split(sql)] if ";" in sql else [sql]:
            self._send(statement, self._defaults | self._allowed(settings), query_id=query_id)

    def insert(self, table: str, columns: str, local_query: str) -> None:
        if data := self.local.output(local_query, "Native"):
            self.send_rows(table, columns, data)

    def send_rows(
        self, table: str, columns: str, data: bytes, format: str = "Native", settings: Mapping[str, object] = {}
    ) -> None:
        chosen = self._defaults | self._allowed({"insert_allow_materialized_columns": 1, **settings})
        body = gzip.compress(data, 1) if self._compresses else data

        def request(query_id: str) -> None:
            # A stream, for the client would by itself send bytes again after a reset.
            self._client.raw_insert(
                f"{table} ({columns})",
                None,
                io.BytesIO(body),
                chosen | {"query_id": query_id},
                format,
                self._compresses,
            )

        self._attempt(request, str(uuid.uuid4()))

    def hides_secret_in(self, sql: str) -> bool:
        return HIDDEN in sql

    def lacking_privileges(self, needed: Sequence[str] = _WRITING) -> list[str]:
        """Return the privileges that writing needs and the user lacks. Stages have new names, so `*.*` is needed."""
        if self._is_read_only:
            return ["readonly = 0"]

        def is_granted(privilege: str) -> bool:
            return self._send(f"CHECK GRANT {privilege} ON *.*", {}, is_repeatable=True).strip() != b"0"

        return [] if is_granted(", ".join(needed)) else [each for each in needed if not is_granted(each)]

    def _connect(self, address: Address) -> None:
        parts = urlsplit(address.url)
        try:
            host, port = parts.hostname, parts.port or (8443 if parts.scheme == "https" else 8123)
        except ValueError:
            host = None
        if parts.scheme not in ("http", "https") or not host:
            raise SettingsError("a server's URL looks like https://user@clickhouse.example.com:8443")
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        self._compresses = None if _is_loopback(host) else "gzip"
        login = Login(unquote(parts.username or "default"), address.password or unquote(parts.password or ""))
        self.login = None if login == Login("default", "") else login
        ca_cert = str(address.ca_cert) if address.ca_cert else None
        origin = f"[{host}]" if ":" in host else host

        def connect(_: str) -> Any:
            import clickhouse_connect  # Not at the top, for the embedded engine starts faster without it.

            return clickhouse_connect.get_client(
                host=origin,
                port=port,
                interface=parts.scheme,
                username=login.user,
                password=login.password,
                ca_cert=ca_cert,
                connect_timeout=min(10, address.timeout),
                send_receive_timeout=address.timeout,
                compress=False,
                query_retries=0,
                autogenerate_session_id=False,
                show_clickhouse_errors=True,
            )

        try:
            self._client = retry(
                lambda: self._attempt(connect, ""),
                min(3, address.retry_seconds),
                lambda error: is_transient(error) and "CERTIFICATE" not in str(error),
            )
        except EngineError as error:
            if error.kind in REFUSALS:
                raise SettingsError(f"{self.name} refuses the user, or ROLLHOUSE_PASSWORD ({error.kind})") from None
            if error.kind != UNANSWERED:  # On a very old server, the client's own first queries fail.
                self._refuse_if_old(_ask_version(f"{parts.scheme}://{origin}:{port}", login, ca_cert))
            raise WarehouseError(f"cannot connect to {self.name}: {error}") from None
        self._refuse_if_old(self._client.server_version)
        self.version = _release(self._client.server_version)
        known = self._client.server_settings
        self._is_read_only = known["readonly"].value != "0"
        if known["output_format_json_quote_decimals"].readonly:
            raise SettingsError(f"the user on {self.name} may change no setting; give it readonly = 2, or only SELECT")
        workarounds = _BEFORE_25_8 if self.version < (25, 8) else {}
        self._defaults = self._allowed(_SERVER_SETTINGS | workarounds)
        self._user_defaults = self._allowed(USER_SETTINGS | workarounds)
        beyond = NARROW_YEARS[1] + 1
        [[zone, *years]] = self.rows(
            f"SELECT serverTimezone(), toYear(toDate32OrZero('{beyond}-06-01')), "
            f"toYear(toDateTime64OrZero('{beyond}-06-01 00:00:00'))"
        )
        self.timezone = str(zone).replace("Etc/UTC", "UTC")
        types = zip(("Date32", "DateTime64"), years, strict=True)
        self.narrow_times = frozenset(name for name, year in types if year != beyond)
        self.prunes_before_final = self.version < _PRUNES_AFTER_FINAL

    def _refuse_if_old(self, version: str) -> None:
        if version and _release(version) < OLDEST:
            needed = ".".join(map(str, OLDEST))
            raise WarehouseError(f"{self.name} runs ClickHouse {version}; Rollhouse needs {needed} or later") from None

    def _allowed(self, settings: Mapping[str, object]) -> dict[str, Any]:
        """Return those of `settings` that this server has, and lets this user change."""
        known = self._client.server_settings
        return {name: value for name, value in settings.items() if name in known and not known[name].readonly}

    def _send(
        self,
        sql: str,
        settings: dict[str, Any],
        parameters: Mapping[str, str] = {},
        *,
        query_id: str | None = None,
        is_repeatable: bool | None = None,
    ) -> bytes:
        is_repeatable = bool(query_id or _REPEATABLE.match(sql)) if is_repeatable is None else is_repeatable
        transport, headers = self._transport()
        settings, bound = settings | transport, _bound(parameters)
        unanswered = self.unanswered

        def request(id: str) -> bytes:
            return bytes(self._client.raw_query(sql, bound, settings | {"query_id": id}, transport_settings=headers))

        def attempt() -> bytes:
            try:
                return self._attempt(request, query_id or str(uuid.uuid4()))
            except EngineError as error:
                if error.kind.endswith("ALREADY_EXISTS") and self.unanswered != unanswered:
                    return b""  # The attempt that got no answer made it.
                raise

        kinds = (*_NOT_RUN, UNANSWERED) if is_repeatable else _NOT_RUN
        return retry(attempt, self.retry_seconds, lambda error: isinstance(error, EngineError) and error.kind in kinds)

    def _transport(self) -> tuple[dict[str, Any], dict[str, str]]:
        """Return the settings and the headers that say how an answer is to be sent."""
        headers = {"Accept-Encoding": "gzip"} if self._compresses else {}
        # Before 25.11 an error would come wrapped in the result's format.
        settings = {"http_write_exception_in_output_format": 0, "enable_http_compression": int(bool(headers))}
        return self._allowed(settings), headers

    def _attempt(self, request: Callable[[str], _T], query_id: str) -> _T:
        from clickhouse_connect.driver.exceptions import ClickHouseError
        from urllib3.exceptions import HTTPError

        try:
            return request(query_id)
        except (ClickHouseError, HTTPError, OSError) as error:
            text = re.sub(r" \(for url [^)]*\)$", "", str(error))
            if self.login and self.login.password:  # An error may quote the statement that creates a dictionary.
                text = text.replace(literal(self.login.password), literal(HIDDEN))
            if "DB::" in text:
                raise engine_error(text[text.index("Code: ") :] if "Code: " in text else text) from None
            reason = hide_secrets(re.sub(r"with url: \S+ ", "", text))[:300]
        self.unanswered += 1
        if query_id:
            # If it is still running, it must not take effect after the caller has looked.
            with suppress(ClickHouseError, HTTPError, OSError):
                self._client.raw_query(f"KILL QUERY WHERE query_id = {literal(query_id)} SYNC")
        raise EngineError(f"no answer from the server: {reason}", UNANSWERED)


@dataclass(frozen=True)
class _Escaped:
    """A parameter that the client must send as it is."""

    text: str

    def __str__(self) -> str:
        return self.text


def _bound(parameters: Mapping[str, str]) -> dict[str, _Escaped]:
    return {name: _Escaped(value) for name, value in parameters.items()}


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _ask_version(url: str, login: Login, ca_cert: str | None) -> str:
    """Return a server's version without the client, or '' if it does not tell."""
    import urllib3

    headers = urllib3.make_headers(basic_auth=f"{login.user}:{login.password}", basic_auth_encoding="utf-8")
    with suppress(urllib3.exceptions.HTTPError, OSError), urllib3.PoolManager(ca_certs=ca_cert) as pool:
        reply = pool.request("POST", url, body="SELECT version()", headers=headers, timeout=10, retries=False)
        if found := re.match(rb"\d+(\.\d+)+", reply.data):
            return found[0].decode()
    return ""


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
