"""Choose the tables that `verify` compares, the stored rows that it recomputes each from, and the keys that count.

A difference proves an error only where both sides still have every event. So keys that a TTL may have reached, above
the table or in it, are left out. If no key tells which those are, all keys are compared, and the TTL is noted as
another possible cause of a difference.
"""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

from rollhouse.errors import InputError
from rollhouse.model.coverage import ExpiryCutoff, keys_after, ttl_is_due
from rollhouse.model.pipeline import Merge, Pipeline, Table, stores_seen_keys
from rollhouse.model.signed import signed_columns
from rollhouse.project.unique import never_replaces
from rollhouse.sql.expr import Ref, aggregates_of, columns_of, is_repeatable
from rollhouse.sql.parsed import Kind
from rollhouse.sql.quoting import Name
from rollhouse.sql.select import Feature
from rollhouse.targets.target import Target
from rollhouse.verify.cutoffs import bucket_end, former_ttls, late_starts, ttl_cutoffs
from rollhouse.verify.measures import Comparison, comparison_for
from rollhouse.verify.view_chains import NoStoredRowsError, ViewChain, chains_into

TTL_IGNORES_KEY = "its TTL does not follow its key"


@dataclass
class TableCheck:
    """What will be compared for one table."""

    table: Table
    chains: list[ViewChain]
    comparison: Comparison
    notes: list[str]
    conditions: list[str] = field(default_factory=list)
    """SQL conditions that select the rows to compare, on both sides."""
    since: int = 0
    """The second from which keys are compared."""
    other_causes: list[str] = field(default_factory=list)
    """What could make the table differ although it is right. With any, a difference proves nothing."""
    causes_explain_only_surplus: bool = False
    """`other_causes` can explain that the table has more than the rows above it give, but not that it has less."""
    is_due: list[str] = field(default_factory=list)
    """SQL conditions that the table's own TTL applies to a recomputed row. If a row meets one, that is a cause too."""
    is_narrowed: bool = False
    """The caller has chosen the keys, so it says nothing about the table if there are none."""

    @property
    def tables(self) -> list[Table]:
        """The tables that the comparison reads."""
        return [self.table, *(chain.table for chain in self.chains)]

    def limit_to_coverage(self, target: Target, now: int, unexpired: Set[Name], *, despite_ttl: bool) -> None:
        """Leave out the keys that may lack events. `unexpired` are the tables whose row counts show no expiry."""
        journal, table = target.journal, self.table
        # On a server a row count is no proof, since another client may have inserted as many rows as have expired.
        proved = set() if target.is_shared else unexpired
        for chain in () if despite_ttl else self.chains:
            self._skip_keys_that_input_lacks(target, chain, now, has_every_row=chain.table.name in proved)
        self.causes_explain_only_surplus = (
            not (former_ttls(journal, table.name) or journal.coverage_starts.has(table.name) or table.is_replacing)
        ) and all(_ttl_only_removes(chain) or chain.table.name in unexpired for chain in self.chains)
        if table.name in proved:
            return
        comparison = replace(self.comparison, keys=self.comparison.keys_and_version(table))
        for each in former_ttls(journal, table.name):
            if each.column in table.columns and comparison.key_determines(Ref(each.column)):
                self.conditions.append(f"{Ref(each.column).sql} > {each.value}")
                self.notes.append(f"only rows after {each.text}, which a former TTL of its own had reached")
            else:
                self.other_causes.append("a former TTL of its own did not follow its key")
        for rule in table.ttl_rules:
            if comparison.key_determines(rule.at):
                self.conditions.append(f"NOT {ttl_is_due(rule.at, now).sql}")
                self.notes.append("only rows that its own TTL has not reached")
            else:
                self.causes_explain_only_surplus = False
                if all(self._recomputes_each_value(name) for name in columns_of(rule.at)):
                    self.is_due.append(ttl_is_due(rule.at, now).sql)
                else:
                    self.other_causes.append(TTL_IGNORES_KEY)

    def limit_to_buckets(self, cutoffs: Mapping[Name, ExpiryCutoff], operator: str) -> None:
        """Keep only the keys that `keys_after` selects with `operator`, for each input table that has a cutoff."""
        keys = self.comparison.keys_and_version(self.table)
        for chain in self.chains:
            cutoff = cutoffs.get(chain.table.name)
            if cutoff and (condition := keys_after(cutoff, self.table, keys, chain.lineage, operator)):
                self.conditions.append(condition)
                self.notes += [f"only keys that reach past {cutoff.text}"] if operator == ">=" else []

    def limit_to(self, condition: str | None) -> None:
        if condition:
            self.conditions.append(condition)
            self.is_narrowed = True

    def _recomputes_each_value(self, column: str) -> bool:
        """Tell whether the recomputed rows have every value that `column` has had in the table."""
        values = (chain.lineage.get(column) if chain.table.keeps_every_row else None for chain in self.chains)
        is_kept = self.table.merges.get(column) not in (Merge.SUM, Merge.FUNCTION)
        return is_kept and all(each and is_repeatable(each) and not aggregates_of(each) for each in values)

    def _skip_keys_that_input_lacks(self, target: Target, chain: ViewChain, now: int, *, has_every_row: bool) -> None:
        engine, journal, table, name = target.engine, target.journal, self.table, chain.table.name
        keys = self.comparison.keys_and_version(table)
        expired = ttl_cutoffs(engine, journal, chain.table, chain.stored_columns_read, now, has_every_row=has_every_row)
        for cutoffs, reason, verb in (
            (expired, f"the TTL of {name}", "expire from"),
            (late_starts(engine, journal, chain, table.name), f"{name} began then", "came before"),
        ):
            for cutoff in cutoffs:
                if cutoff and (condition := keys_after(cutoff, table, keys, chain.lineage)):
                    self.conditions.append(condition)
                    self.notes.append(f"only keys wholly after {cutoff.text}: {reason}")
                    self.since = max(self.since, bucket_end(engine, cutoff, table, keys, chain.lineage))
                else:
                    self.other_causes.append(f"rows {verb} {name}, and no key here tells which")


def choose_checks(
    pipeline: Pipeline, paused: Mapping[Name, Name], only: Sequence[Name]
) -> tuple[list[TableCheck], dict[Name, str]]:
    """Return the checks for the tables in `only`, or for all destinations; and why each other one cannot be checked.

    `paused` maps the destination of each paused view to that view.
    """
    checks, not_checkable = [], {}
    for name in _destinations(pipeline, paused, only):
        try:
            if name in paused:
                raise NoStoredRowsError(f"{paused[name]} is paused")
            checks.append(_check_for(pipeline, name))
        except NoStoredRowsError as reason:
            not_checkable[name] = str(reason)
    return checks, not_checkable


def _destinations(pipeline: Pipeline, paused: Iterable[Name], only: Sequence[Name]) -> Iterable[Name]:
    fed = {*paused, *(view.destination for view in pipeline.views.values())}
    fed |= {each.destination or name for name, each in pipeline.definitions.items() if each.kind is Kind.REFRESHABLE}
    fed -= {name for name, table in pipeline.tables.items() if table.is_null or stores_seen_keys(name)}
    for name in only:
        if name not in fed:
            raise InputError(f"no view feeds {pipeline.table(name).name}, so there is nothing to verify")
    return only or fed


def _check_for(pipeline: Pipeline, name: Name) -> TableCheck:
    if not pipeline.views_into(name):
        raise NoStoredRowsError("a refreshable view fills it on a schedule, so it holds an earlier state")
    table = pipeline.tables.get(name)
    if table is None:
        raise NoStoredRowsError("a view writes to it, but it does not exist")
    if not table.is_comparable:
        raise NoStoredRowsError(f"there is no comparison for the engine {table.engine}")
    chains = chains_into(pipeline, name)
    for chain in chains:
        if chain.has_volatile_filter:
            raise NoStoredRowsError(f"{chain.views[-1].name} filters on the time of the insert, or at random")
        if table.keeps_every_row and not (_keeps_rows(pipeline, chain.table) or chain.aggregates):
            raise NoStoredRowsError(f"it keeps each row that {chain.table.name} has since merged with others")
    lineages = [chain.lineage for chain in chains]
    aggregated = any(chain.aggregates for chain in chains)
    comparison = comparison_for(table, lineages, aggregated=aggregated, signed=signed_columns(pipeline, name))
    return TableCheck(table, chains, comparison, _notes(pipeline, comparison, chains))


def _ttl_only_removes(chain: ViewChain) -> bool:
    """Tell whether a TTL on the chain's table can only take events out of a recomputation, and alter none."""
    table = chain.table
    deletes = not any(rule.is_group_by for rule in table.ttl_rules) and not any(c.ttl for c in table.stored)
    by_row = all(
        view.select.features <= {Feature.ARRAY_JOIN, Feature.UNION} and not view.lookups for view in chain.views
    )
    return table.keeps_every_row and deletes and by_row


def _keeps_rows(pipeline: Pipeline, table: Table) -> bool:
    return table.keeps_every_row or never_replaces(pipeline, table, for_good=True)


def _notes(pipeline: Pipeline, comparison: Comparison, chains: list[ViewChain]) -> list[str]:
    notes = []
    if loose := [f"{each.name} within {each.tolerance}" for each in comparison.measures if each.tolerance]:
        notes.append(", ".join(loose))
    if comparison.left_out:
        notes.append(f"not compared: {', '.join(comparison.left_out)}")
    if lookups := sorted({str(name) for chain in chains for view in chain.views for name in view.lookups}):
        notes.append(f"recomputed with {', '.join(lookups)} as it is now")
    notes += [
        f"{chain.table.name} is read with FINAL; its views also saw the rows it replaced"
        for chain in chains
        if chain.is_final and not chain.views[0].is_final and not _keeps_rows(pipeline, chain.table)
    ]
    return notes
