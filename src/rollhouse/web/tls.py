"""The certificate of both ports. A renewed one is used for the connections that follow."""

import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from rollhouse.errors import SettingsError
from rollhouse.web.watched_files import WatchedFiles, read

_LONGEST_NOTICE = timedelta(days=14)


class _Loaded(NamedTuple):
    context: ssl.SSLContext
    leaf: x509.Certificate


class Certificate:
    def __init__(self, chain: Path, key: Path) -> None:
        self._files = WatchedFiles("certificate", [chain, key], lambda: _load(chain, key))
        self.refresh = self._files.refresh
        self.context = self._files.value.context
        self.context.sni_callback = self._use_newest

    def problem(self) -> str | None:
        """Say if a renewal cannot be used, or the certificate is in the last tenth of its life."""
        leaf = self._files.value.leaf
        start, end = leaf.not_valid_before_utc, leaf.not_valid_after_utc
        is_ending = end - datetime.now(UTC) < min((end - start) / 10, _LONGEST_NOTICE)
        ending = f"the certificate is valid only until {end:%Y-%m-%d %H:%M}Z; renew it"
        return self._files.failure or (ending if is_ending else None)

    def _use_newest(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        """OpenSSL calls this in each handshake, whether or not the client names a server."""
        connection.context = self._files.value.context


def _load(chain: Path, key: Path) -> _Loaded:
    def refuse_passphrase() -> str:
        raise SettingsError(f"{key} has a passphrase; remove it with `openssl pkey`")

    try:
        leaf = x509.load_pem_x509_certificates(read(chain))[0]
    except ValueError:
        raise SettingsError(f"{chain} has no certificate in the PEM format") from None
    if b"PRIVATE KEY-----" not in read(key):
        raise SettingsError(f"{key} has no private key in the PEM format; name its file with --tls-key")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        context.load_cert_chain(chain, key, refuse_passphrase)
    except OSError as error:
        if "KEY_TOO_SMALL" in str(error):
            raise SettingsError(f"the key in {key} is too short to be safe") from None
        raise SettingsError(f"{key} is not the key of the first certificate in {chain}") from None
    return _Loaded(context, leaf)
