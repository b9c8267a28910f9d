"""One dataset: its declaration, parsed and checked against its table."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from rollhouse.errors import EngineError, InputError
from rollhouse.model.pipeline import Pipeline, Table, is_internal
from rollhouse.model.signed import count_column, state_of
from rollhouse.model.totals import conjuncts, rewrite
from rollhouse.model.unmerged import read_without_final
from rollhouse.project.catalog import read_type
from rollhouse.query.declaration import Declaration, Mask, Window, mistake, read_window
from rollhouse.query.plugin import Protection
from rollhouse.sql.engine import Engine
from rollhouse.sql.expr import Call, Const, Expr, Opaque, Ref, aggregates_of, show, subexpressions, substitute
from rollhouse.sql.faults import is_transient
from rollhouse.sql.parsed import Kind
from rollhouse.sql.parser import ParseError
from rollhouse.sql.quoting import Name
from rollhouse.sql.statement import Statement
from rollhouse.sql.types import Type


@dataclass(frozen=True)
class Field:
    """An expression over the dataset's table, with its type."""

    expr: Expr
    type: Type
    mask: Mask | None = None

    @property
    def masked(self) -> "Field":
        """The field as a caller without `unmask` sees it. A value no longer than `keep_last` is hidden whole."""
        if self.mask is None:
            return self
        text, kept = Call("toString", (self.expr,)), Const(str(self.mask.keep_last))
        tail = Call(
            "if", (Call("greater", (Call("lengthUTF8", (text,)), kept)), Call("rightUTF8", (text, kept)), _NONE)
        )
        hidden = Call("concat", (Const("'****'"), tail if self.mask.keep_last else _NONE))
        return Field(hidden, Type("Nullable", (Type("String"),)))


_NONE = Const("''")


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    table: Table
    time: Field | None
    where: frozenset[Expr]
    scope: Mapping[str, Field]
    """For each claim that a token needs, the expression that has to equal it."""
    dimensions: Mapping[str, Field]
    measures: Mapping[str, Field]
    needs_final: bool = False
    """Whether it reads a view or a Merge table whose rows depend on what has been merged so far."""
    windows: Mapping[str, Window | None] = field(default_factory=dict)
    """By the name of a measure."""


def bind(
    engine: Engine, pipeline: Pipeline, name: Name, path: Path, declared: Declaration, protection: Protection
) -> Dataset:
    """Check a declaration against the table `name`, and return the dataset. Raises SchemaError."""
    definition = pipeline.definitions.get(name)
    try:
        if is_internal(name):
            raise InputError(f"{name} belongs to Rollhouse")
        table = Table.of(definition) if definition and definition.kind is Kind.PLAIN_VIEW else pipeline.table(name)
    except InputError as error:
        raise mistake(path, "table", str(error)) from None

    def field(key: str, sql: str, *, is_measure: bool = False, mask: Mask | None = None) -> Field:
        try:
            expr = parse_expression(engine, table.name, table.columns, sql)
            if is_measure and not (aggregates_of(expr) and rewrite(expr, _as_aggregate)):
                raise InputError("a measure is made of aggregates and constants, as in sum(revenue) / count()")
            if not is_measure and aggregates_of(expr):
                raise InputError("only a measure may hold an aggregate")
            if is_measure:
                protection.check_measure(expr)
            elif key.startswith("dimensions.") or key == "time":
                mask = protection.mask_for(expr, mask)
            type = type_of(engine, table, expr)
            if any(leaf.name == "String" for leaf in type.leaves()):
                expr = protection.guard_text(expr)
                type = type_of(engine, table, expr)
            if type.name == "AggregateFunction":
                raise InputError("this gives a state, not a value")
        except (ParseError, EngineError, InputError) as error:
            if isinstance(error, EngineError) and is_transient(error):
                raise
            message = re.sub(r"[.:]? [Ii]n scope .*?(?=\. Maybe you meant|$)", "", str(error), flags=re.DOTALL)
            raise mistake(path, key, message) from None
        return Field(expr, type, mask)

    time = field("time", declared.time) if declared.time else None
    if time and (not time.type.is_time or time.type.nullable):
        raise mistake(path, "time", f"it is {time.type.sql}; write a date or a time that is never NULL")
    if time and time.mask:
        raise mistake(path, "time", "it is a sensitive value")
    scope = {claim: field("scope", sql) for claim, sql in declared.scope if sql is not None}
    for claim, column in protection.scope.items():
        if scope.setdefault(claim, field("scope", column.sql)).expr != column:
            raise mistake(
                path, "scope", f"the {claim} of {name.table} is {show(column)}; a dataset can only add to that"
            )
    dataset = Dataset(
        path.stem,
        table,
        time,
        conjuncts(field("where", declared.where).expr if declared.where else None) | _has_rows(pipeline, table),
        scope,
        {name: field(f"dimensions.{name}", each.sql, mask=each.mask) for name, each in declared.dimensions.items()},
        {name: field(f"measures.{name}", each.sql, is_measure=True) for name, each in declared.measures.items()},
        windows={name: read_window(each.window) for name, each in declared.measures.items() if each.window},
    )
    if not table.has_parts and read_without_final(pipeline, table.definition, lambda _: False).depends_on_merges:
        return replace(dataset, needs_final=True)
    return through_view(pipeline, dataset)


def declared_scope(engine: Engine, pipeline: Pipeline, name: Name, declared: Declaration) -> dict[str, Expr]:
    """Return the scope of a dataset over `name`, which need not be deployed. Mistakes are left for `bind`."""
    found: dict[str, Expr] = {}
    for claim, sql in declared.scope if name in pipeline.definitions else ():
        with suppress(ParseError, InputError):
            found |= {claim: parse_expression(engine, name, pipeline.starred(name), sql)} if sql else {}
    return found


def _has_rows(pipeline: Pipeline, table: Table) -> set[Expr]:
    """Return the condition, if one is needed, that leaves out a rollup's groups whose rows have all been taken back."""
    if not (table.is_rollup and (name := count_column(pipeline, table.name))):
        return set()
    count = Call("finalizeAggregation", (Ref(name),)) if state_of(table.columns[name]) else Ref(name)
    return {Call("notEquals", (count, Const("0")))}


def through_view(pipeline: Pipeline, dataset: Dataset, *, has_rollup: bool = False) -> Dataset:
    """Restate a dataset over a simple plain view as one over the view's table, whose rollups and TTL then apply.

    A view with FINAL stays unless its table has such a rollup, or is taken to by `has_rollup`.
    """
    if dataset.table.name in pipeline.tables:
        return dataset
    select = dataset.table.definition.select(pipeline.starred)
    table = pipeline.tables.get(select.source) if select.source else None
    fields = [*dataset.scope.values(), *dataset.dimensions.values(), *dataset.measures.values()]
    exprs = [*(each.expr for each in fields), *dataset.where, *select.outputs.values()]
    has_subquery = any(isinstance(part, Opaque) for expr in exprs for part in subexpressions(expr))
    has_rollup = has_rollup or bool(table and pipeline.final_views_below([table.name]))
    is_followed = select.is_final and has_rollup and table and table.is_replacing
    if (
        not (table and (table.keeps_every_row or is_followed))
        or select.features
        or select.group_by is not None
        or has_subquery
    ):
        return dataset

    def moved(field: Field) -> Field:
        return replace(field, expr=substitute(field.expr, select.outputs))

    return Dataset(
        dataset.name,
        table,
        dataset.time and moved(dataset.time),
        conjuncts(select.where) | {substitute(each, select.outputs) for each in dataset.where},
        {name: moved(each) for name, each in dataset.scope.items()},
        {name: moved(each) for name, each in dataset.dimensions.items()},
        {name: moved(each) for name, each in dataset.measures.items()},
        windows=dataset.windows,
    )


@lru_cache(maxsize=4096)
def type_of(engine: Engine, table: Table, expr: Expr) -> Type:
    """Ask the engine for the type of `expr` over `table`. Raises EngineError if the expression is invalid there."""
    text = engine.rows(f"DESCRIBE (SELECT {expr.sql} FROM {table.name.sql})")[0][1]
    return read_type(engine, text)


def parse_expression(engine: Engine, table: Name, columns: Iterable[str], sql: str) -> Expr:
    text = f"CREATE VIEW v AS SELECT {sql}\n FROM {table.sql}"
    view = Statement.parse(engine.parser, text, table.database).for_one_node()
    select = view.select(lambda _: dict.fromkeys(columns, True))
    if len(select.outputs) != 1 or select.source != table or select.where:
        raise InputError("write one expression")
    return next(iter(select.outputs.values()))


def _as_aggregate(expr: Expr) -> Expr | None:
    return expr if isinstance(expr, Call) and expr.aggregate else None
