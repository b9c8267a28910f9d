"""Which rows a caller with a tenant, owner or space may write, going by the datasets' scopes."""

from collections.abc import Iterable, Iterator

from rollhouse.datasets.dataset import Dataset
from rollhouse.datasets.question import Caller
from rollhouse.datasets.totals import all_of, rewrite
from rollhouse.errors import ForbiddenError
from rollhouse.project.pipeline import Pipeline
from rollhouse.sql.expr import Call, Const, Expr, Ref, aggregates_of
from rollhouse.sql.select import Feature
from rollhouse.sql.text import Name, literal


def writable_rows(pipeline: Pipeline, datasets: Iterable[Dataset], table: Name, caller: Caller) -> str:
    """A condition on the columns of `table`, or '' for any row. Raises ForbiddenError if there can be none."""
    conditions: set[Expr] = set()
    for dataset in datasets if caller.claims else ():
        own = Caller(caller.claims).within(dataset)
        tops = [name for name in pipeline.tables if _reads(pipeline, dataset) & set(pipeline.below([name]))]
        if not own or table not in pipeline.below(tops):
            continue
        for each in own:
            found = list(_origins(pipeline, dataset.table.name, each.field.expr, table))
            if not found or None in found:
                raise ForbiddenError(f"rows for {table} cannot be checked against the scope of {dataset.name}")
            claim = Const(literal(str(each.values[0])))
            conditions |= {Call("equals", (Call("toString", (expr,)), claim)) for expr in filter(None, found)}
    return all_of(conditions).sql if conditions else ""


def _reads(pipeline: Pipeline, dataset: Dataset) -> frozenset[Name]:
    name = dataset.table.name
    return frozenset([name]) if name in pipeline.tables else dataset.table.definition.reads


def _origins(pipeline: Pipeline, table: Name, expr: Expr | None, top: Name) -> Iterator[Expr | None]:
    """For each way from `top` to `table`, `expr` over the columns of `top`, or None if no row there decides it."""
    if table == top:
        yield expr
        return
    selects = [view.select for view in pipeline.views_into(table)]
    if table not in pipeline.tables and table in pipeline.definitions:
        selects = [pipeline.definitions[table].select(pipeline.starred)]
    for select in selects:
        outputs: dict[Expr, Expr] = {
            Ref(name): each for name, each in select.outputs.items() if not aggregates_of(each)
        }
        above = expr and rewrite(expr, outputs.get) if Feature.UNION not in select.features else None
        if select.source:
            yield from _origins(pipeline, select.source, above and rewrite(above, _column), top)


def _column(expr: Expr) -> Expr | None:
    return expr if isinstance(expr, Ref) else None
