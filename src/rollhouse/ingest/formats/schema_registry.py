"""A client of Confluent's Schema Registry.

Confluent's own client is not used for these three requests. It needs ten more packages, and by default it trusts its
own list of certificates, not the machine's.
"""

import base64
import json
import os
import re
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from http.client import HTTPException
from typing import Any
from uuid import UUID

from rollhouse.errors import WarehouseError
from rollhouse.ingest.formats.schema_ids import SchemaId

URL_SETTINGS = (
    "format_avro_schema_registry_url",
    "format_protobuf_schema_registry_url",
    "format_schema_registry_url",
    "kafka_schema_registry_url",
    "schema_registry_url",
)
"""The settings of a Kafka table that say where its registry is. The first is ClickHouse's."""
_KINDS = {"AVRO": "Avro", "JSON": "JSON Schema", "PROTOBUF": "Protobuf"}
_NOT_FOUND = (40401, 40402, 40403)
"""The registry's codes for a subject, a version and a schema that it does not have."""
_GREATEST_ID = 2**31 - 1
_CONTEXT = re.compile(r":\.[^:]*:")
"""The start of a subject that is not in the default context."""

NamedSchemas = tuple[tuple[str, str], ...]
"""The texts of schemas, each after the name by which another refers to it."""


def url_among(settings: Mapping[str, str]) -> str:
    return next(filter(None, map(settings.get, URL_SETTINGS)), "")


class UnusableSchemaError(Exception):
    """No message with this schema id can be read. The arguments are the cause and the detail of its dead letter."""


class _UnknownRouteError(OSError):
    """A 404 without one of the registry's own codes. It may come from a proxy, so it says nothing about a schema."""


class SchemaRegistry:
    """Fetches schemas by their id. A schema never changes, so each is fetched once."""

    def __init__(self, url: str) -> None:
        # A password may hold a slash, at which a URL parser would take the part before it for the host.
        scheme, _, rest = (os.environ.get("ROLLHOUSE_SCHEMA_REGISTRY_URL") or url).strip().partition("://")
        user, _, address = rest.rpartition("@")
        self._url = f"{scheme.lower()}://{address}".rstrip("/")
        credentials = base64.b64encode(urllib.parse.unquote(user).encode()).decode()
        self._headers = {"Authorization": f"Basic {credentials}"} if user else {}
        self._schemas: dict[tuple[SchemaId, str], NamedSchemas] = {}

    def schemas(self, id: SchemaId) -> Sequence[str]:
        """Return just the texts of `named_schemas`, for Avro."""
        return [text for _, text in self.named_schemas(id, "AVRO")]

    def named_schemas(self, id: SchemaId, kind: str) -> NamedSchemas:
        """Return the schemas that the one with this id refers to, at any depth, and lastly its own, without a name.

        Raise UnusableSchemaError if the registry's answer rules the schema out, and WarehouseError without an answer.
        """
        if not self._url.startswith(("http://", "https://")):
            raise WarehouseError(f"set {URL_SETTINGS[0]} or ROLLHOUSE_SCHEMA_REGISTRY_URL to a URL")
        if (id, kind) not in self._schemas:
            # As a descriptor, a Protobuf schema has its messages in the order in which serializers count them.
            options = ("format=serialized",) if kind == "PROTOBUF" else ()
            try:
                found = self._schema(id, kind, options)
                self._schemas[id, kind] = (*self._referenced(found, set(), options), ("", found["schema"]))
            except (OSError, HTTPException, ValueError, KeyError, AttributeError, TypeError) as error:
                raise WarehouseError(f"the schema registry at {self._url} is not available: {error}") from None
        return self._schemas[id, kind]

    def _schema(self, id: SchemaId, wanted: str, options: Sequence[str]) -> Any:
        if isinstance(id, UUID):
            found = self._with_guid(id, options)
        else:
            # The registry answers a greater id as it does a wrong URL.
            found = self._get(f"schemas/ids/{id}", *options) if id <= _GREATEST_ID else None
        if found is None:
            raise UnusableSchemaError(f"the registry has no {_KINDS[wanted]} schema with the message's id", str(id))
        if (kind := found.get("schemaType") or "AVRO") != wanted:
            cause = f"the message is written with {_KINDS.get(kind, kind)}, not with {_KINDS[wanted]}"
            raise UnusableSchemaError(cause, f"its schema id is {id}")
        rules = (found.get("ruleSet") or {}).get("encodingRules") or ()
        if types := [str(rule.get("type")) for rule in rules if not rule.get("disabled")]:
            cause = "the message is encrypted or otherwise encoded by a rule of its schema"
            raise UnusableSchemaError(cause, f"schema {id} has {', '.join(types)}")
        return found

    def _with_guid(self, guid: UUID, options: Sequence[str]) -> Any:
        """A registry that does not know the route for GUIDs, but answers on that for ids, is too old to have any."""
        try:
            return self._get(f"schemas/guids/{guid}", *options)
        except _UnknownRouteError:
            self._get(f"schemas/ids/{_GREATEST_ID}")
        try:
            return self._get(f"schemas/guids/{guid}", *options)  # The registry may just have come back.
        except _UnknownRouteError:
            return None

    def _referenced(self, schema: Any, seen: set[str], options: Sequence[str]) -> Iterator[tuple[str, str]]:
        """Yield what `schema` refers to. Of references with one name the first counts, as in the registry."""
        context = _CONTEXT.match(schema.get("subject") or "")
        for reference in schema.get("references") or ():
            if reference["name"] in seen:
                continue
            seen.add(reference["name"])
            subject, version = reference["subject"], int(reference["version"])
            if context and not _CONTEXT.match(subject):
                subject = context[0] + subject
            path = f"subjects/{urllib.parse.quote(subject, safe='')}/versions/{version}"
            found = self._get(path, "deleted=true", *options)
            if found is None:
                cause = "the message's schema refers to one that the registry does not have"
                raise UnusableSchemaError(cause, f"version {version} of {subject}")
            yield from self._referenced(found, seen, options)
            yield reference["name"], found["schema"]

    def _get(self, path: str, *options: str) -> Any:
        """Return the registry's answer, or None if it says that it has no such thing."""
        request = urllib.request.Request(
            f"{self._url}/{path}?{'&'.join(options)}".removesuffix("?"), headers=self._headers
        )
        try:
            with urllib.request.urlopen(request, timeout=5) as reply:
                return dict(json.load(reply))
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
            if _error_code(error.read()) in _NOT_FOUND:
                return None
            raise _UnknownRouteError(str(error)) from None


def _error_code(body: bytes) -> object:
    try:
        return json.loads(body).get("error_code")
    except (ValueError, AttributeError):
        return None
