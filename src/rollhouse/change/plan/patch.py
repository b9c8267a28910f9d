"""`Patch`: how a table is rebuilt from hard links to its old parts, so that the work follows what changes in it."""

from dataclasses import dataclass, field

from rollhouse.model.coverage import NEVER, Span
from rollhouse.verify.slices import Slices


@dataclass(frozen=True)
class Removal:
    """Some rows of a table: those that meet `condition`, and those whose `key` the query `keys` gives."""

    condition: str = "0"
    key: str = ""
    keys: str = ""

    @property
    def sql(self) -> str:
        return f"(({self.condition}) OR {self.key} IN ({self.keys}))" if self.keys else self.condition


@dataclass(frozen=True)
class Patch:
    """A table that is edited only loses and gains rows. In any other, the slices that may differ are recomputed."""

    removed: Removal = field(default_factory=Removal)
    """The rows to remove. In a table that is recomputed, it concerns those that cannot be."""
    added: str = ""
    """A query for the stored columns of the rows to add."""
    slices: Slices = field(default_factory=Slices)
    """Those to recompute, besides the ones that the changed rows above reach."""
    time: str = ""
    replaced: Span = NEVER
    """The range of the column `time` for which the table above gets all events anew, even those that had expired."""
