"""What a user's own statement means for rebuilds. It goes by the words, and errs towards caution."""

import re

from rollhouse.ingest.journal import Mark
from rollhouse.ingest.writer import Writer, written_directly

_INSERT = re.compile(r"\binsert\s+into\s+(?:table\s+)?((?:[\w.]|`[^`]+`|\"[^\"]+\")+)", re.IGNORECASE)
_REMOVAL = re.compile(r"\b(delete|truncate|(drop|detach|move|replace)\s+part(ition)?)\b", re.IGNORECASE)
_REWRITE = re.compile(r"(^|;|\n|\*/)\s*(alter|delete|update|truncate|drop|rename|exchange|detach)\b", re.IGNORECASE)


def take_note(writer: Writer, query: str) -> None:
    """Inserted rows cannot be recomputed, and a rebuild's snapshots would undo any other change to a table."""
    marks = [written_directly(writer.settings.name(re.sub('[`"]', "", name))) for name in _INSERT.findall(query)]
    if _REMOVAL.search(query):
        named = (name for name in writer.pipeline.tables if re.search(rf"\b{re.escape(name.table)}\b", query))
        marks += [Mark("rows removed", str(name), True) for name in named]
    writer.journal.commit([*marks, *([Mark("change", "begun", None)] if _REWRITE.search(query) else [])])
