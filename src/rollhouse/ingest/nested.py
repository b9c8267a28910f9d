"""The two ways to name a Nested column in an event: `items` as a whole, or `items.sku` and `items.qty`."""

from collections import defaultdict

from rollhouse.model.pipeline import Table
from rollhouse.project.settings import SourceSettings
from rollhouse.sql.statement import Column


def flattened(table: Table, settings: SourceSettings) -> dict[str, list[Column]]:
    """The arrays that the engine made of each Nested column, unless `fields` or another column has a say in them."""
    groups = defaultdict(list)
    for column in table.insertable:
        whole, _, element = column.name.partition(".")
        if whole and element and column.type.bare.name == "Array" and whole not in table.columns:
            groups[whole].append(column)
    return {whole: parts for whole, parts in groups.items() if all(each.name not in settings.fields for each in parts)}


def dotted_names(table: Table, settings: SourceSettings) -> dict[str, list[str]]:
    """For each Nested column, flattened or not, the names of its arrays."""
    names = {whole: [part.name for part in parts] for whole, parts in flattened(table, settings).items()}
    for column in table.insertable:
        if column.type.name == "Nested":
            names[column.name] = [f"{column.name}.{label}" for label in column.type.labels]
    return names
