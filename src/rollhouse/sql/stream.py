"""A query's output, read through a pipe while the query runs, so that its size does not matter."""

import fcntl
import os
import select
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from rollhouse.errors import EngineError

PIECE = 1 << 20
_LOOK_EVERY = 50
"""Milliseconds."""
_PRODUCERS = ThreadPoolExecutor(1024, "rollhouse-stream")


@dataclass(frozen=True)
class Reading:
    """One statement that only reads, and how it is to run."""

    sql: str
    """It has no output clause, such as FORMAT."""
    format: str
    database: str
    settings: Mapping[str, object] = field(default_factory=dict)
    parameters: Mapping[str, str] = field(default_factory=dict)
    """They fill each `{name:Type}`, escaped as in TSV."""
    revision: int = 0
    """The version of the format Native that a client has asked for."""
    is_select: bool = True


class Stream(ABC):
    """A running query. It waits while its output is not read. For one thread at a time, which has to close it."""

    def __init__(self) -> None:
        self.counts: Mapping[str, int] = {}
        """Once the output has ended, what is known of `read_rows`, `read_bytes` and `result_rows`."""
        self._stopping = threading.Event()
        self._pipe, writing = os.pipe()
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, PIECE)
        self._ready = select.poll()
        self._ready.register(self._pipe, select.POLLIN)
        self._has_ended = False
        self._producing = _PRODUCERS.submit(self._produce_and_close, writing)

    def read(self, size: int = PIECE, is_wanted: Callable[[], bool] = lambda: True) -> bytes:
        """Return at least `size` bytes, or else all that is left. Raises EngineError if the query fails.

        It raises as well once the output `is_wanted` no more.
        """
        pieces, gathered = [], 0
        while gathered < size and not self._has_ended:
            if not is_wanted():
                raise EngineError("the query was cancelled", "QUERY_WAS_CANCELLED")
            if data := self._take():
                pieces.append(self._converted(data))
                gathered += len(pieces[-1])
        if self._has_ended:
            self.counts = self._producing.result()
        return b"".join(pieces)

    def close(self) -> None:
        """Stop the query, and wait for its end. The pipe is drained, or the engine would count a failed write."""
        self._stopping.set()
        while not self._has_ended:
            with suppress(EngineError):
                self._kill()  # Again and again, since it may not have started yet.
            for _ in range(16):
                if not self._take():
                    break
        os.close(self._pipe)

    def _take(self) -> bytes:
        """Return what the pipe has, after a short wait at most."""
        if not self._ready.poll(_LOOK_EVERY):
            return b""
        data = os.read(self._pipe, PIECE)
        self._has_ended = not data
        return data

    def _produce_and_close(self, pipe: int) -> Mapping[str, int]:
        try:
            return self._produce(pipe)
        finally:
            os.close(pipe)

    @abstractmethod
    def _produce(self, pipe: int) -> Mapping[str, int]:
        """Run the query, write its output to the file descriptor `pipe`, and return `counts`. On another thread."""

    @abstractmethod
    def _kill(self) -> None:
        """Ask the engine to stop the query."""

    def _converted(self, data: bytes) -> bytes:
        """Return the output that the next bytes from the pipe complete."""
        return data
