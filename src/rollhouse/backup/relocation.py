"""Move names from one database to another. A backup has the project's under a stand-in, for targets name it freely."""

import json
import re
from dataclasses import dataclass

from rollhouse.ingest.sources.request_log import StoredRequest
from rollhouse.sql.quoting import Name, literal

STAND_IN = "rollhouse_project"


@dataclass(frozen=True)
class Relocation:
    """Call it with a name. One in any other database than `old` stays as it is."""

    old: str
    new: str

    def __call__(self, name: Name) -> Name:
        return Name(self.new, name.table) if name.database == self.old else name

    def in_words(self, text: str) -> str:
        """Move each full name among words that spaces separate.

        >>> Relocation("a", "b").in_words("a.x data.y a.z 1")
        'b.x data.y b.z 1'
        """
        return re.sub(rf"(?<!\S){re.escape(self.old)}\.", lambda _: f"{self.new}.", text)

    def in_request_key(self, key: str) -> str:
        """Move the table's name at the start of an idempotency key's stored form, which is a JSON array."""
        old, new = (json.dumps([f"{each}."]).removesuffix('"]') for each in (self.old, self.new))
        return new + key.removeprefix(old) if key.startswith(old) else key

    def in_request(self, request: StoredRequest) -> StoredRequest:
        key = request.key and self.in_request_key(request.key)
        return request._replace(db=self(Name(request.db, request.name)).database, key=key)

    def in_sql(self, value: str) -> str:
        """Return an expression that moves the full name in the SQL string `value`."""
        old, new = literal(f"{self.old}."), literal(f"{self.new}.")
        return f"if(startsWith({value}, {old}), concat({new}, substring({value}, length({old}) + 1)), {value})"
