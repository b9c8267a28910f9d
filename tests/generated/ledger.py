"""Every event that counts, kept in Python, where no view or TTL reaches it."""

from generated.rollups import dimensions


def literal(value):
    return "NULL" if value is None else f"'{value}'"


class Ledger:
    """The engine evaluates expressions over these rows in plain SELECTs that read no table."""

    def __init__(self):
        self.rows = {}

    def add(self, rows):
        self.rows |= {row["id"]: row for row in rows}

    def moments(self, until):
        return {row["moment"] for row in self.rows.values() if row["moment"] <= until}

    def table(self, source):
        """A subquery with the columns of `events`, and `moment`."""
        names = ["moment", *source.types]
        structure = ", ".join(f"text_{name} Nullable(String)" for name in names)
        lines = "\\n".join(
            "\\t".join("\\\\N" if row[name] is None else str(row[name]) for name in names) for row in self.rows.values()
        )
        columns = ", ".join(f"CAST(text_{name} AS {type}) AS {name}" for name, type in source.types.items())
        return (
            f"(SELECT CAST(text_moment AS Int64) AS moment, {source.ts('moment')} AS ts, {columns}, "
            f"toInt64({source.alias}) AS worth, toInt64({source.materialized}) AS made "
            f"FROM format(TSV, '{structure}', '{lines}'))"
        )

    def rollup_query(self, pipeline, rollup):
        """One GROUP BY over all rows. Buckets get their stored type after it, so groups that this joins show twice."""
        source, root = pipeline.source, pipeline.lineage(rollup)[0]
        buckets = [pipeline.bucket_of_event(rollup, key) for key in rollup.keys]
        others = [*(dimensions(source)[name][0] for name in rollup.dimensions), *["id"] * (not rollup.engine)]
        stored = [f"CAST({sql} AS {key.type})" for sql, key in zip(buckets, rollup.keys, strict=True)]
        return (
            f"SELECT {', '.join([*stored, *others, *(each.sql() for each in root.measures)])} "
            f"FROM {self.table(source)} WHERE {root.filter or 1} GROUP BY {', '.join(buckets + others)}"
        )
