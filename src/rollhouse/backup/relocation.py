"""Move names from one database to another. A backup has the project's under a stand-in, for targets name it freely."""

import re
from dataclasses import dataclass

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

    def in_sql(self, value: str) -> str:
        """Return an expression that moves the full name in the SQL string `value`."""
        old, new = literal(f"{self.old}."), literal(f"{self.new}.")
        return f"if(startsWith({value}, {old}), concat({new}, substring({value}, length({old}) + 1)), {value})"
