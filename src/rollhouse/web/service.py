"""`run`: own the warehouse, read its sources and serve HTTP until told to stop."""

import gc
import logging
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rollhouse.errors import SettingsError, WarehouseError
from rollhouse.project.settings import FILE, read_settings
from rollhouse.running import RunningWarehouse
from rollhouse.web.loopback import is_loopback
from rollhouse.web.token_checker import TokenChecker

if TYPE_CHECKING:
    from starlette.types import ASGIApp

    from rollhouse.web.tls import Certificate

log = logging.getLogger("rollhouse")

_DRAIN_SECONDS = 20
_KEEP_ALIVE_SECONDS = 30
"""As long as ClickHouse keeps an idle connection, which its clients count on."""


def serve(
    project: Path,
    host: str,
    port: int,
    clickhouse_port: int | None,
    stop: threading.Event,
    tls_files: tuple[Path, Path] | None = None,
) -> None:
    """Serve HTTP, or HTTPS with a certificate and its key. Return once `stop` is set and all received is committed."""
    checker = TokenChecker(project, read_settings(project).http.oidc)
    if not checker.is_on and not is_loopback(host):
        raise SettingsError(
            f"set ROLLHOUSE_JWT_SECRET, or [http.oidc] in {FILE}, to serve on {host}; "
            "without tokens only loopback is allowed"
        )
    certificate = None
    if tls_files:
        from rollhouse.web import tls

        certificate = tls.Certificate(*tls_files)
    with RunningWarehouse(project, stop) as house:
        if not house.take_over():
            return
        clickhouse_port = house.settings.http.clickhouse_port if clickhouse_port is None else clickhouse_port
        with ExitStack() as stack:
            ports = [port] if clickhouse_port is None else [port, clickhouse_port]
            listeners = [stack.enter_context(_listen(host, each)) for each in ports]
            with house.running():
                _follow_credentials(house, checker, certificate, stop)
                _answer_requests(house, host, listeners, checker, certificate, stop)


def _follow_credentials(
    house: RunningWarehouse, checker: TokenChecker, certificate: "Certificate | None", stop: threading.Event
) -> None:
    """Keep the secrets, the certificate and the provider's keys current, also while the warehouse is stuck."""

    def follow_files() -> None:
        while not stop.wait(0.5):
            checker.secrets.refresh()
            if certificate:
                certificate.refresh()

    threading.Thread(target=follow_files, name="rollhouse-credentials", daemon=True).start()
    house.add_check("secrets", lambda: checker.secrets.failure)
    if certificate:
        house.add_check("certificate", certificate.problem)
    if provider := checker.provider:
        threading.Thread(target=provider.follow, args=[stop], name="rollhouse-keys", daemon=True).start()
        house.add_check("identity_provider", lambda: provider.failure)


def _answer_requests(
    house: RunningWarehouse,
    host: str,
    listeners: list[socket.socket],
    checker: TokenChecker,
    certificate: "Certificate | None",
    stop: threading.Event,
) -> None:
    """A second listener is for ClickHouse's clients. The web stack is imported here, while the sources are read."""
    port, *others = (each.getsockname()[1] for each in listeners)
    address = ("https://" if certificate else "http://") + (f"[{host}]" if ":" in host else host)
    with _taking_short_turns():
        import uvicorn

        from rollhouse.web.app import create_app
        from rollhouse.web.limits import Limits
        from rollhouse.web.protocol import BoundedProtocol

        app: ASGIApp = create_app(house, limits := Limits(house), checker)
        if others:
            from rollhouse.web.clickhouse.app import beside

            app = beside(app, others[0], house, limits, checker)
            log.info("ClickHouse's HTTP interface is at %s:%d", address, others[0])
    gc.freeze()
    config = uvicorn.Config(
        app,
        http=BoundedProtocol,
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
        ssl_context_factory=(lambda *_: certificate.context) if certificate else None,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[listeners], name="rollhouse-http")
    log.info("listening on %s:%d", address, port)
    thread.start()
    try:
        house.keep_house(thread.is_alive)
    finally:
        stop.set()
        house.hurry()
        server.should_exit = True
        thread.join()


@contextmanager
def _taking_short_turns() -> Iterator[None]:
    """Let other threads have the GIL soon. They would wait 5 ms for it after each call to the engine or to Kafka."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(0.0002)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        raise WarehouseError(f"cannot listen on {host} port {port}: {error.strerror}") from None
    # asyncio does this only for sockets of its own. Without it, each reply's body waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
