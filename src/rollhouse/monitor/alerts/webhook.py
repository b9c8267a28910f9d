"""Post to a webhook. Its address is a secret, so no error and no log line has any part of it."""

import logging
import os
from contextvars import ContextVar
from typing import Any
from urllib.parse import unquote

from rollhouse.errors import RollhouseError, SettingsError
from rollhouse.project.service_settings import AlertSettings, web_address

VARIABLE = "ROLLHOUSE_ALERTS_WEBHOOK"
TIMEOUT_SECONDS = 10

# urllib3 quotes the address in its log, as when it warns of an answer with odd headers.
_is_posting = ContextVar("is_posting", default=False)
for _logger in ("urllib3.connection", "urllib3.connectionpool"):
    logging.getLogger(_logger).addFilter(lambda _: not _is_posting.get())


class WebhookError(RollhouseError):
    """The webhook has not taken a message."""


def address_of(settings: AlertSettings) -> str | None:
    """Return the webhook's address, if there is one. The environment wins over the settings."""
    try:
        return web_address(given) if (given := os.environ.get(VARIABLE)) else settings.webhook
    except ValueError as error:
        raise SettingsError(f"{VARIABLE} {error}") from None


def post(address: str, body: dict[str, Any]) -> None:
    """Post `body` as JSON, through the environment's proxy if it names one. Raises WebhookError unless it is taken."""
    # Not at the top, for `run` checks the address before its sources start.
    from urllib.request import getproxies, proxy_bypass

    import urllib3

    def login(url: urllib3.util.Url) -> str | None:
        return url.auth and unquote(url.auth)

    _is_posting.set(True)
    try:
        url = urllib3.util.parse_url(address)
        pool = urllib3.PoolManager()
        if (proxy := getproxies().get(url.scheme or "")) and not proxy_bypass(url.netloc or ""):
            via = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
            pool = urllib3.ProxyManager(via.url, proxy_headers=urllib3.make_headers(proxy_basic_auth=login(via)))
        with pool:
            answer = pool.request(
                "POST",
                url._replace(auth=None).url,
                json=body,
                headers=urllib3.make_headers(basic_auth=login(url), user_agent="rollhouse"),
                timeout=urllib3.Timeout(total=TIMEOUT_SECONDS),
                retries=False,
                preload_content=False,
            )
            answer.close()
    except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
        reasons = {
            urllib3.exceptions.NameResolutionError: "its host's name is not known",
            urllib3.exceptions.NewConnectionError: "it takes no connection",
            urllib3.exceptions.TimeoutError: f"it did not answer within {TIMEOUT_SECONDS} s",
            urllib3.exceptions.SSLError: "TLS failed; SSL_CERT_FILE can name the authority of its certificate",
            urllib3.exceptions.ProxyError: "the proxy does not reach it",
        }
        found = (text for kind, text in reasons.items() if isinstance(error, kind))
        raise WebhookError(next(found, "the connection failed")) from None
    finally:
        _is_posting.set(False)
    if not 200 <= answer.status < 300:
        raise WebhookError(f"it answered with the status {answer.status}")
