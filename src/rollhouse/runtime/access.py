"""Reaching a project's warehouse: as its owner if nobody else is, and through the owner otherwise."""

import fcntl
import logging
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from rollhouse.errors import EngineUnavailableError, InputError, RollhouseError, WarehouseError
from rollhouse.runtime.forwarding import Listener, NoOwnerError, forward

if TYPE_CHECKING:
    from rollhouse.runtime.owner import Owner

log = logging.getLogger("rollhouse")

_WAIT_SECONDS = 300


class _Proxy:
    """Turns each call of a method into a call by name, which can cross to another process."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)


class Access:
    """One process's way to a warehouse.

    An embedded warehouse has one owner, which holds the lock on its `directory`. On a server every Access is an owner,
    and keeps its local engine in a temporary directory.
    """

    def __init__(self, project: Path, target: str | None = None, directory: Path | None = None) -> None:
        from rollhouse.project.settings import choose_target

        self.project = project.resolve()
        self.owner: Owner | None = None
        self._held = ExitStack()
        self._lock = threading.Lock()
        self._closed = False
        self._target_name, self.target = target, choose_target(self.project, target)
        if self.target and not directory:
            directory = Path(self._held.enter_context(tempfile.TemporaryDirectory(prefix="rollhouse-")))
        self.directory = directory or self.project / ".rollhouse"
        if not self.target and not any((self.project / n).exists() for n in ("schema", "rollhouse.toml", ".rollhouse")):
            raise InputError(f"{self.project} is not a Rollhouse project; start one with `rollhouse init`")

    def close(self) -> None:
        self._closed = True
        self._held.close()
        self.owner = None

    @property
    def commands(self) -> "Owner":
        """The owner's commands, wherever it is. Only its methods can be used, and each call refreshes it first."""
        return cast("Owner", _Proxy(self._call))

    def _call(self, method: str, *args: Any, **keywords: Any) -> Any:
        """Call a method of the Owner. If the owner has left, this process takes its place."""
        deadline = time.monotonic() + _WAIT_SECONDS
        while not self._closed:
            if self.owner:
                return self._handle(method, args, keywords)
            try:
                return forward(self.directory, method, args, keywords)
            except NoOwnerError:
                if time.monotonic() > deadline:
                    raise WarehouseError(f"another process has {self.directory} locked and does not answer") from None
            try:
                if not self.own():
                    time.sleep(0.05)
            except EngineUnavailableError:
                self._start_host()
        raise WarehouseError("this warehouse has been closed")

    def own(self) -> bool:
        """Become the owner, unless another process is."""
        with self._lock, ExitStack() as stack:
            if self.owner:
                return True
            try:
                self.directory.mkdir(mode=0o700, exist_ok=True)
                lock = stack.enter_context((self.directory / "lock").open("a"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError as error:
                raise WarehouseError(f"cannot open {self.directory}: {error.strerror}") from None
            from rollhouse.runtime.opening import open_owner

            self.owner = stack.enter_context(open_owner(self.project, self.directory, self.target))
            stack.callback(Listener(self.directory, self._handle).close)
            self._held.push(stack.pop_all())
        return True

    def wait_to_own(self, stop: threading.Event) -> "Owner | None":
        """Become the owner once the present one has left. Return None if `stop` is set first."""
        started, told = time.monotonic(), False
        while not self.own() and not stop.wait(0.2):
            with suppress(NoOwnerError):
                process, is_running = forward(self.directory, "describe", (), {})
                if is_running:
                    raise WarehouseError(f"`rollhouse run` is already running on this project, as process {process}")
                if not told and time.monotonic() - started > 1:
                    log.info("waiting for process %d to close the warehouse", process)
                    told = True
        return self.owner

    def _handle(self, method: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        assert self.owner
        self.owner.refresh(to_restore=method == "restore")
        return getattr(self.owner, method)(*args, **keywords)

    def _start_host(self) -> None:
        """Start a child process that owns the warehouse until this one closes it, for chDB is in use here."""
        command = [
            sys.executable,
            "-c",
            "from rollhouse.runtime.access import host; host()",
            str(self.project),
            self._target_name or "",
            str(self.directory),
        ]
        child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert child.stdout
        self._held.callback(child.communicate)
        if (answer := child.stdout.readline().strip()) != "ready":
            raise WarehouseError(answer or f"cannot start a process to open {self.directory}")


def host() -> None:
    """Own a warehouse for the parent process, until it closes standard input."""
    access = Access(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
    try:
        access.own()
        print("ready", flush=True)
        sys.stdin.read()
    except RollhouseError as error:
        print(error, flush=True)
    finally:
        access.close()
