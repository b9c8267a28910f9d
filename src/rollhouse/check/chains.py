"""Rules about where a view's rows come from: other views, and tables whose rows are replaced."""

from collections.abc import Iterator, Mapping
from itertools import combinations, islice

from rollhouse.check.per_insert import drops_only_zeros
from rollhouse.check.rule import ERROR, WARNING, Fault, Faults, Link
from rollhouse.check.tables import undeclared_dimensions
from rollhouse.model.aggregates import aggregate, combines, is_additive, is_state, merges_by
from rollhouse.model.merges import arbitrary_columns, merging_functions
from rollhouse.model.pipeline import Merge, Pipeline, Table, View
from rollhouse.model.regrouping import reads_partial_results
from rollhouse.model.row_versions import SelectStep, UnmergedRows, apply_select
from rollhouse.model.signed import signed_columns
from rollhouse.model.totals import conjuncts
from rollhouse.project.unique import never_replaces
from rollhouse.sql.columns import Column
from rollhouse.sql.expr import Call, Expr, Ref, aggregates_of, columns_of, show, subexpressions, substitute
from rollhouse.sql.query import Query
from rollhouse.sql.quoting import Name
from rollhouse.sql.select import Feature

_MOST_PATHS = 64


def reads_partial_rows(link: Link) -> Faults:
    """Find a count, filter, sum of maxima or other non-linear use of a rollup's rows in the next view of a chain.
    It is a warning if no view above groups those rows.

    That view gets what the view above it wrote for one insert, before any merge.
    """
    source, select = link.source, link.view.select
    merged = {name: aggregate(function, Ref(name)) for name, function in merging_functions(source).items()}
    computed = _partial_results(link.pipeline, source, merged)
    if not (link.pipeline.views_into(source.name) or undeclared_dimensions(link.pipeline, source)):
        merged |= {name: aggregate("any", Ref(name)) for name in arbitrary_columns(source)}
    partial, parts = computed or merged, merged | computed
    if source.is_replacing or not partial:
        return

    def varies(expr: Expr) -> bool:
        return bool(columns_of(expr) & partial.keys())

    def is_passed_on(column: Column, merge: Merge, expr: Expr) -> bool:
        function = link.merged_by(column) or ("any" if merge in (Merge.ANY, Merge.LATEST) else None)
        if function:
            return merges_by(substitute(expr, parts), function, link.type_of)
        return merge is not Merge.KEY and (isinstance(expr, Ref) or combines(substitute(expr, parts), link.type_of))

    filters = (each for each in conjuncts(select.where) if not drops_only_zeros(link, each, parts))
    wrong = [select.where] if select.where and any(map(varies, filters)) else []
    wrong += filter(varies, select.group_by or ())
    for call in (call for expr in select.outputs.values() for call in aggregates_of(expr)):
        if not reads_partial_results(call, parts, link.type_of):
            wrong.append(call)
    for column, merge, expr in () if link.has_group_by else link.outputs():
        is_amount = varies(expr) or link.adds_up(column)
        if is_amount and not is_passed_on(column, merge, expr):
            wrong.append(expr)
    for expr in wrong[:1]:
        yield Fault(
            ERROR if computed else WARNING,
            f"{show(expr)} sees the partial rows that each insert adds to {link.source.name.table}, not its totals",
            "sum the columns, or merge states with -MergeState",
        )


def counts_replaced_rows(link: Link) -> Faults:
    """Find a view that sums or counts over a Replacing table, or over a Collapsing one without its sign."""
    source = link.source
    if source.keeps_every_row or source.is_rollup or not source.has_parts:
        return
    if never_replaces(link.pipeline, source, for_good=False):
        return
    sign = columns_of(source.definition.engine_arguments[0]) if "Collapsing" in source.engine else frozenset()
    for expr in [each for each in link.counted_results() if not sign & columns_of(each)][:1]:
        yield Fault(
            ERROR,
            f"{show(expr)} takes in every row inserted into {source.name.table}, "
            "also those that are later replaced or cancelled",
            f"weigh it by {min(sign)}" if sign else _with_final(source),
        )


def keeps_replaced_values(link: Link) -> Faults:
    """Find a minimum, distinct count, group or filter in a view that sees the old versions of a row.

    A repeated row does these no harm, but they cannot take a value back once it is replaced.
    """
    source, select = link.source, link.view.select
    if source.keeps_every_row or source.is_rollup or not source.has_parts or any(link.counted_results()):
        return
    if never_replaces(link.pipeline, source, for_good=False):
        return
    if not (link.has_group_by or link.table.is_rollup):
        for name in islice(_rollups_behind(link.pipeline, link.table), 1):
            message = f"{link.name} passes every version that is inserted into {source.name.table} on to {name.table}"
            yield Fault(WARNING, message, f"fill {name.table} {_with_final(source)}")
        return
    groups = tuple(link.keys if select.group_by is None else select.group_by)
    outputs = {}
    for column, _, expr in link.outputs():
        function = None if link.has_group_by else link.merged_by(column)
        outputs[column.name] = aggregate(function, expr) if function else expr
    query = Query(where=(select.where,) if select.where else (), group_by=groups)
    if misreading := apply_select(UnmergedRows(source), SelectStep(query, outputs, matches_once=False))[1]:
        yield Fault(
            WARNING,
            f"{misreading.what} sees every version that is inserted into {source.name.table}, "
            f"so {link.name} keeps values that were replaced or deleted since",
            _with_final(source),
        )


def counts_duplicates(link: Link) -> Faults:
    """Find sums or counts that are fed beside a Replacing table that removes repeats."""
    counted = list(link.counted_results())
    for view in link.pipeline.views_from(link.source.name) if counted else ():
        sibling = link.pipeline.tables.get(view.destination)
        if sibling and never_replaces(link.pipeline, sibling, for_good=False):
            continue
        if (
            sibling
            and sibling.is_replacing
            and _copies_events(view, link.source, sibling)
            and not link.source.is_replacing
        ):
            yield Fault(
                WARNING,
                f"{sibling.name.table} removes repeated events, "
                f"but {link.name} is fed beside it and counts each repeat",
                f"set `unique` on the source, or read FROM {sibling.name.table} FINAL",
            )
            return


def update_not_passed_on(link: Link) -> Faults:
    """Find a view between Replacing tables that drops updates, deletions or the version."""
    source, table, select = link.source, link.table, link.view.select
    if not (source.is_replacing and table.is_replacing) or never_replaces(link.pipeline, source, for_good=False):
        return
    changing = {name for name, merge in source.merges.items() if merge is Merge.LATEST}
    deleted = {name for each in source.definition.engine_arguments[1:] for name in columns_of(each)}
    filtered = columns_of(select.where) & changing if select.where else frozenset()
    if filtered:
        message = f"a new version that fails the filter on {min(filtered)} is dropped, so {link.name} keeps the old one"
        yield Fault(ERROR if filtered & deleted else WARNING, message, "pass every version on, and filter when reading")
    elif deleted and not deleted & select.columns:
        yield Fault(ERROR, f"{min(deleted)} is not passed on, so {link.name} keeps rows that were deleted")
    elif moving := changing & {name for key in link.keys for name in columns_of(key)}:
        yield Fault(WARNING, f"when {min(moving)} changes, {link.name} keeps the old row under its old key")
    elif source.version and not table.version:
        yield Fault(WARNING, f"{link.name} has no version, so an older version that comes late replaces a newer one")


def counted_twice(link: Link) -> Faults:
    """Find two paths that bring the same rows to one table. It is reported at the later view."""
    views = link.pipeline.views_into(link.table.name)
    if len(views) < 2 or link.table.is_replacing:
        return
    paths = [(view, *path) for view in views[:_MOST_PATHS] for path in islice(_paths(link.pipeline, view), _MOST_PATHS)]
    for (first, root, a, a_where), (second, other_root, b, b_where) in combinations(paths, 2):
        if (
            second.name == link.view.name
            and first is not second
            and root == other_root
            and (a_where == b_where or not (a_where and b_where))
        ):
            shared = a.keys() & b.keys()
            amounts = [name for name in shared if link.table.merges.get(name) is not Merge.KEY]
            if all(_have_same_inputs(a[name], b[name]) for name in shared) and (amounts or link.table.keeps_every_row):
                yield Fault(
                    ERROR if a_where == b_where else WARNING,
                    f"rows of {root.table} reach {link.name} both through this view "
                    f"and through {first.name.table}, and count twice",
                    "drop one of the two views",
                )
                return


def _with_final(source: Table) -> str:
    return f"FROM {source.name.table} FINAL" + ("" if source.is_replacing else ", in a refreshable or plain view")


def _partial_results(pipeline: Pipeline, table: Table, merged: Mapping[str, Call]) -> dict[str, Expr]:
    """Return the columns of `table` that views fill with one insert's aggregates, each with its aggregate.

    `merged` has the aggregate by which the table merges a column. A view that does not match it is reported itself.
    """
    found: dict[str, Expr] = {name: aggregate("sum", Ref(name)) for name in signed_columns(pipeline, table.name)}
    for path in (path for view in pipeline.views_into(table.name) for path in view.select.paths):
        for name, expr in path.outputs.items():
            if not aggregates_of(expr):
                continue
            if name in merged and not (is_state(merged[name]) or merges_by(expr, merged[name].name)):
                found[name] = merged[name]
            else:
                # A sum of the table's own column has a known type.
                found[name] = aggregate("sum", Ref(name)) if is_additive(expr) else expr
    return found


def _rollups_behind(pipeline: Pipeline, table: Table) -> Iterator[Name]:
    """Yield the rollups that get the rows of a Null table, also through further Null tables."""
    for view in pipeline.views_from(table.name) if table.is_null else ():
        below = pipeline.tables[view.destination]
        yield from [below.name] if below.is_rollup else _rollups_behind(pipeline, below)


def _copies_events(view: View, source: Table, table: Table) -> bool:
    """Whether `view` fills the Replacing `table` with events, and not with a list of the values that occur in them."""
    select = view.select
    if select.group_by is not None:
        return False
    read = source.inputs(name for expr in select.outputs.values() for name in columns_of(expr))
    values = {name for name, expr in select.outputs.items() if columns_of(expr) and Ref(name) != table.version}
    is_list = Feature.DISTINCT in select.features or all(table.merges.get(name) is Merge.KEY for name in values)
    return not is_list or read >= {column.name for column in source.insertable}


def _paths(pipeline: Pipeline, view: View) -> Iterator[tuple[Name, dict[str, Expr], frozenset[Expr]]]:
    """Yield each table above `view`, with the view's results and the filters on the way over that table's columns."""
    outputs, where = dict(view.select.outputs), frozenset(filter(None, [view.select.where]))
    yield view.source, outputs, where
    for upper in pipeline.views_into(view.source):
        for root, inputs, filters in _paths(pipeline, upper):
            lineage = {name: substitute(expr, inputs) for name, expr in outputs.items()}
            yield root, lineage, filters | {substitute(each, inputs) for each in where}


def _have_same_inputs(a: Expr, b: Expr) -> bool:
    """Whether two expressions are made of the same columns and constants, whatever functions they call."""

    def inputs(expr: Expr) -> set[Expr]:
        return {part for part in subexpressions(expr) if not isinstance(part, Call)}

    return inputs(a) == inputs(b)
