"""Which rows a caller with a tenant, owner or space may read and write, according to the datasets' scopes."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from rollhouse.errors import ForbiddenError
from rollhouse.model.pipeline import Pipeline
from rollhouse.model.totals import all_of, rewrite
from rollhouse.query.dataset import Dataset
from rollhouse.query.filters import Condition
from rollhouse.sql.expr import Call, Const, Expr, Ref, aggregates_of
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name, literal
from rollhouse.sql.select import Feature


@dataclass(frozen=True)
class Caller:
    """Who makes a request, and what their token allows."""

    claims: Mapping[str, str] = field(default_factory=dict)
    """The tenant, owner and space whose rows the caller may see."""
    needs_claims: bool = False
    """Whether a missing claim gets the request refused. If not, it leaves that part of the scope unfiltered."""
    may_unmask: bool = False

    def within(self, dataset: Dataset) -> list[Condition]:
        """Return the conditions that keep the caller inside the dataset's scope. Raises ForbiddenError."""
        if self.needs_claims and (lacking := [claim for claim in dataset.scope if claim not in self.claims]):
            raise ForbiddenError(f"the dataset {dataset.name} needs a token with the claim {lacking[0]}")
        conditions = []
        for claim in (claim for claim in dataset.scope if claim in self.claims):
            try:
                conditions.append(Condition.of(dataset.scope[claim], "=", self.claims[claim], "UTC"))
            except ValueError as error:
                raise ForbiddenError(f"the {claim} {error}") from None
        return conditions


def writable_rows(pipeline: Pipeline, datasets: Iterable[Dataset], table: Name, caller: Caller) -> str:
    """Return the condition that rows which `caller` writes to `table` must meet, or '' if any row will do.

    Raises ForbiddenError if the rows cannot be checked against the scope of a dataset that they reach.
    """
    conditions: set[Expr] = set()
    for dataset in datasets if caller.claims else ():
        if not (dataset.scope and table in pipeline.below(_inputs(pipeline, dataset.table.name))):
            continue
        # A tenant may write for all of its owners, but an owner is one only inside a tenant.
        needs_claims = caller.needs_claims and "tenant" in dataset.scope.keys() - caller.claims.keys()
        own = Caller(caller.claims, needs_claims).within(dataset)
        for each in own:
            found = list(_origins(pipeline, dataset.table.name, each.field.expr, table))
            if not found or None in found:
                raise ForbiddenError(f"rows for {table} cannot be checked against the scope of {dataset.name}")
            claim = Const(literal(str(each.values[0])))
            conditions |= {Call("equals", (Call("toString", (expr,)), claim)) for expr in filter(None, found)}
    return all_of(conditions).sql if conditions else ""


def _inputs(pipeline: Pipeline, table: Name) -> set[Name]:
    """Return every table whose rows can appear in `table`. A Merge, Distributed or Buffer table may read any."""
    found, queue = set(), [table]
    while queue:
        if (name := queue.pop()) in found or name not in pipeline.definitions:
            continue
        found.add(name)
        if name in pipeline.tables and pipeline.tables[name].engine in ("Merge", "Distributed", "Buffer"):
            return set(pipeline.tables)
        queue += pipeline.definitions[name].reads
        queue += (view for view, each in pipeline.definitions.items() if each.destination == name)
    return found


def _origins(pipeline: Pipeline, table: Name, expr: Expr | None, top: Name) -> Iterator[Expr | None]:
    """Yield `expr` over the columns of `top`, once for each path from `top` to `table`; None if they do not give it."""
    if table == top:
        yield expr
        return
    selects = [view.select for view in pipeline.views_into(table)]
    for name, each in pipeline.definitions.items():
        if each.kind in (Kind.PLAIN_VIEW, Kind.REFRESHABLE) and table in (name, each.destination):
            selects.append(each.select(pipeline.starred))
    for select in selects:
        outputs: dict[Expr, Expr] = {
            Ref(name): each for name, each in select.outputs.items() if not aggregates_of(each)
        }
        above = expr and rewrite(expr, outputs.get) if Feature.UNION not in select.features else None
        if select.source:
            yield from _origins(pipeline, select.source, above and rewrite(above, _column), top)


def _column(expr: Expr) -> Expr | None:
    return expr if isinstance(expr, Ref) else None
