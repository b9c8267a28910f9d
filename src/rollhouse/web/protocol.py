"""Uvicorn's quick HTTP protocol, with what it lacks: limits on a request's head and at a stop, and hanging up."""

from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_LARGEST_HEAD = 64 << 10
_TOO_LARGE = f"The request's line and headers are larger than {_LARGEST_HEAD >> 10} KiB."
_LAST_SECONDS = 2
TRANSPORT = "rollhouse.transport"
"""The key of the connection in a request's scope."""
IS_EXPENDABLE = "rollhouse.is_expendable"
"""If an application sets this key in a request's scope, a stop does not wait long for the answer."""


class BoundedProtocol(HttpToolsProtocol):
    _head_bytes = 0
    """What has arrived since the last complete head or piece of a body."""
    _is_head_too_large = False

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > _LARGEST_HEAD and not self.transport.is_closing():
            self.send_400_response(_TOO_LARGE)

    def send_400_response(self, msg: str) -> None:
        super().send_400_response(_TOO_LARGE if self._is_head_too_large else msg)

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(_LAST_SECONDS, self._cut_off)

    def _cut_off(self) -> None:
        if self.cycle and IS_EXPENDABLE in self.cycle.scope:
            self.transport.abort()
        elif self.cycle and self.cycle.more_body:
            self.transport.close()
        if self.scheme == "https":
            self._drop_once_closed()

    def _drop_once_closed(self) -> None:
        """Closing TLS waits for the client to close too, which an idle connection in a pool never does."""
        if self.transport.is_closing():
            self.transport.abort()
        else:
            self.loop.call_later(_LAST_SECONDS, self._drop_once_closed)

    def on_headers_complete(self) -> None:
        """A large head may arrive in one piece. An error here makes uvicorn answer 400."""
        if self._head_bytes > _LARGEST_HEAD < len(self.url) + sum(len(name) + len(text) for name, text in self.headers):
            self._is_head_too_large = True
            raise ValueError(_TOO_LARGE)
        self._head_bytes = 0
        cast(dict[str, object], self.scope)[TRANSPORT] = self.transport
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)
