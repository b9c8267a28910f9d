"""The quickest way to convert: rows that arrive in the types of their columns are stored as they are."""

import re
from collections import Counter

from rollhouse.ingest.convert.families import OBJECTS
from rollhouse.ingest.convert.row_sql import Conversion, zero
from rollhouse.ingest.convert.rows import ANY_SIZE, Rows
from rollhouse.ingest.convert.value_reader import MISSING
from rollhouse.ingest.field_matching import Matcher
from rollhouse.ingest.formats.events import IN_ORDER
from rollhouse.ingest.formats.native import NativeLines, fills_as_it_is
from rollhouse.sql.quoting import quote, quote_all

_OUR_ALIAS = re.compile(r"__(row|bad|[sv]\d+)")


def read(conversion: Conversion, matcher: Matcher, rows: Rows) -> bool:
    """Fill `rows` and return True, unless they have no types, or need more than to be copied."""
    if not isinstance(lines := rows.events.lines, NativeLines):
        return False
    sent, match, table = lines.types, matcher.match([*lines.types]), conversion.table
    fields = {name: path[0] for name, path in match.fields.items()}
    absent = [column for column in table.insertable if column.name not in fields]
    settled = {name for name, field in fields.items() if not sent[field].nullable}
    if (
        match.fault
        or conversion.rules.envelope
        or any(type.bare.family in OBJECTS and matcher.columns_inside((name,)) - settled for name, type in sent.items())
        or any(map(_OUR_ALIAS.fullmatch, sent))
        or any(conversion.is_required(each) or each.name.partition(".")[0] in conversion.flattened for each in absent)
        or not all(
            name in table.columns and fills_as_it_is(sent[each], table.columns[name]) for name, each in fields.items()
        )
    ):
        return False
    source = rows.resources.enter_context(lines.source())
    select = ["rowNumberInAllBlocks() AS __row", "0 AS __bad"]
    for n, column in conversion.numbered_insertable:
        if column.name in fields:
            select.append(f"{quote(fields[column.name])} AS __v{n}")
        else:
            select.append(f"{zero(column.type)} AS __v{n}, {MISSING} AS __s{n}")
    rows.table = f"(SELECT {', '.join(select)} FROM {source} SETTINGS {IN_ORDER}, {ANY_SIZE})"
    rows.select_from_table(conversion, {column.name for column in absent})
    if all(name == field for name, field in fields.items()):
        rows.shortcut = quote_all(fields), f"SELECT {quote_all(fields)} FROM {source}"
    rows.ignored = Counter(dict.fromkeys(match.ignored, len(lines)))
    rows.defaulted = Counter({column.name: len(lines) for column in absent if conversion.gets_zero(column)})
    return True
