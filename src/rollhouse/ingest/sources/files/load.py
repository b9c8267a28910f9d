"""`load`: taking one file now."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

from rollhouse.errors import InputError
from rollhouse.ingest.batch import Batch, report_of
from rollhouse.ingest.formats import registry as formats
from rollhouse.ingest.sources.files.ledger import Ledger
from rollhouse.ingest.sources.files.lineage import File
from rollhouse.ingest.sources.files.taking import Options, Taking
from rollhouse.ingest.sources.load_options import STDIN, Load, Loaded, UnreadableError
from rollhouse.ingest.writer import OvertakenError, Writer
from rollhouse.project.settings import SourceSettings
from rollhouse.reports import LoadReport, Progress, total
from rollhouse.sql.quoting import Name
from rollhouse.targets.target import Target

_ATTEMPTS = 50
"""How often a load looks at its file again because another process has loaded one meanwhile."""


def load_file(
    writer: Writer, target: Target, settings: SourceSettings, table: Name, load: Load, progress: Progress
) -> Loaded:
    """Load what `table` has not taken of a file. A load that was interrupted goes on."""
    named, ledger, reports = load.format or settings.format, Ledger.of(target.journal, table), list[LoadReport]()
    encoding, header = load.encoding or settings.encoding, load.header and settings.header
    options = Options(formats.named(named) if named else None, encoding, header, load.again, load.is_streamed)
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            taking = _load(writer, target, ledger, load, options, reports, progress)
            break
        except BaseException as error:
            ledger.doubt()
            if not (isinstance(error, OvertakenError) and attempts_left):
                raise
            options = replace(options, again=options.again and not reports)
    if taking.was_loaded and not reports:
        return Loaded(LoadReport(already_loaded=True, notes=_deletions(target, table)))
    can_stream = taking.survey.is_plain and taking.survey.path == load.path
    return Loaded(replace(total(reports), notes=tuple(taking.notes)), taking.bytes_not_needed, can_stream)


def _load(
    writer: Writer,
    target: Target,
    ledger: Ledger,
    load: Load,
    options: Options,
    reports: list[LoadReport],
    progress: Progress,
) -> Taking:
    journal, table, place = target.journal, ledger.table, load.address or str(load.path)
    with ExitStack() as cleanup, ExitStack() as holding:
        inode = 0 if load.address or not load.path.exists() else load.path.stat().st_ino
        file = File(place, load.label, load.path, inode, may_grow=load.may_grow, is_finished=not load.may_grow)
        holding.enter_context(ledger.held())
        with ThreadPoolExecutor(1) as pool:
            surveying = pool.submit(Taking, target, ledger, file, options, cleanup)
            writer.get_ready(table)
        matcher = writer.matcher(table)
        try:
            taking = surveying.result()
            if load.is_trimmed and taking.survey.digest:
                raise InputError("the table has been emptied since it began")

            def batches() -> Iterator[Batch]:
                size = taking.survey.all.length
                for piece in taking.pieces(matcher):
                    is_first = piece.is_claim and not (piece.lines_before or piece.skipped or load.may_grow)
                    yield ledger.batch([piece], fit_required=is_first)
                    progress(load.label, int(size * piece.share), size)

            with closing(writer.write_all(batches())) as written:
                for batch, receipt in written:
                    reports += [report_of(batch, receipt)] if batch.messages or batch.rejections else []
                    if not load.may_grow and taking.record and taking.record.prefix == taking.survey.all:
                        holding.close()
        except InputError as error:
            raise UnreadableError(f"{load.label}: {error}") from None
    if taking.digest and not (load.may_grow or taking.lineage.is_short_copy):
        has_a_past = load.label != STDIN and (taking.record or taking.was_loaded)
        seen = [journal.file_hashes.set((table, place), taking.digest)] if has_a_past else []
        journal.commit([journal.files.set((table, taking.digest), {"done": True}), *seen])
    return taking


def _deletions(target: Target, table: Name) -> tuple[str, ...]:
    """Return a note if rows of a loaded file may be gone."""
    if not (changed := [str(name) for name in target.pipeline.below([table]) if target.journal.rows_removed.has(name)]):
        return ()
    return (
        f"rows have been deleted from {', '.join(changed)} since some load; --again loads the file again, "
        "also those of its rows that are still there",
    )
