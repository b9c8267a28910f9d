"""The objects of a pattern in an S3 bucket. boto3 finds the credentials and the endpoint in its usual ways."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from rollhouse.errors import InputError
from rollhouse.ingest.sources.files.patterns import Pattern
from rollhouse.ingest.sources.files.stores import Listed, Store, UnreachableError

_CONFIG = Config(connect_timeout=10, read_timeout=30, retries={"mode": "standard"})
_PROBE_SECONDS = 0.5
_PAGE = 1000


def connect(address: str) -> tuple[Any, str, str]:
    """Return a client for an `s3://` address, the bucket's name, and the rest of the address."""
    name, _, keys = address[len("s3://") :].partition("/")
    if "@" in name or ":" in name:
        raise InputError("an s3:// address has no login or port; set AWS_ACCESS_KEY_ID and AWS_ENDPOINT_URL instead")
    with asking(address):
        return boto3.Session().client("s3", config=_CONFIG), name, keys


@contextmanager
def asking(what: str, verb: str = "read") -> Iterator[None]:
    """Turn the errors of a client into UnreachableError."""
    try:
        yield
    except (BotoCoreError, Boto3Error, ClientError, OSError, ValueError) as error:
        raise UnreachableError(f"cannot {verb} {what}: {error}") from None


class Bucket(Store):
    may_grow = False

    def __init__(self, address: str) -> None:
        self._client, self._name, keys = connect(address)
        self._pattern, self._root, self._last_key, self._asked = Pattern(keys), f"s3://{self._name}/", "", 0.0

    def list(self) -> dict[str, Listed]:
        self._last_key = ""
        return self._after_the_last()

    def changes(self, seconds: float) -> dict[str, Listed]:
        """New keys mostly sort last, and asking for those costs one small request."""
        time.sleep(seconds)
        return self._after_the_last() if time.monotonic() - self._asked >= _PROBE_SECONDS else {}

    @contextmanager
    def fetched(self, place: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="rollhouse-") as folder:
            with asking("it"):
                self._client.download_file(
                    self._name, place.removeprefix(self._root), str(path := Path(folder, "object"))
                )
            yield path

    def _after_the_last(self) -> dict[str, Listed]:
        pattern, found, self._asked = self._pattern, {}, time.monotonic()
        where: dict[str, Any] = {"Bucket": self._name, "Prefix": pattern.base + pattern.first_letters}
        where |= {"StartAfter": self._last_key} if self._last_key else {}
        with asking(self._root + pattern.base):
            for page in self._client.get_paginator("list_objects_v2").paginate(
                **where, PaginationConfig={"PageSize": _PAGE}
            ):
                for each in page.get("Contents", ()):
                    if pattern.matches((key := each["Key"]).removeprefix(pattern.base)) and not key.endswith("/"):
                        found[self._root + key] = Listed(
                            each["Size"], each["ETag"], 0, each["LastModified"].timestamp()
                        )
                    last = key
                self._last_key = last if page.get("Contents") else self._last_key
        return found
