"""The journal and the log of requests are read after the fence is released, as they were under it."""

from contextlib import closing

from rollhouse.ingest.sources.request_log import RequestLog, StoredRequest
from rollhouse.sql.quoting import Name
from rollhouse.state.records import Mark
from rollhouse.state.values import LogPosition
from rollhouse.targets.embedded.journal import FileJournal


def test_the_journal_gives_records_of_any_kind_and_none_that_came_later(tmp_path):
    marks = [Mark("a new kind", f"{n:03}", n) for n in range(500)]
    with closing(FileJournal(tmp_path / "journal.db", fsync=False)) as journal:
        journal.commit(marks)
        with journal.frozen() as found:
            journal.commit([Mark("a new kind", "499", None), Mark("z", "", 1)])
            assert list(found) == marks


def test_the_log_gives_no_request_that_is_committed_or_came_later(tmp_path):
    path, table = tmp_path / "requests/log.db", Name("d", "t")
    requests = [StoredRequest(*table, "layout", None, "", n + 0.5, 1, "[]", "/w==") for n in range(1, 5)]
    with closing(RequestLog(path, fsync=False)) as log, closing(RequestLog(path, fsync=False)) as reader:
        log.add_missing(requests[:3])
        with reader.frozen() as waiting:
            log.add_missing(requests)
            log.remove_received_at([2.5])
            assert list(waiting({(table, log.id): LogPosition("layout", 1, 1.5)})) == requests[1:3]
            assert list(waiting({(table, "another log"): LogPosition("layout", 1, 1.5)})) == requests[:3]
        assert log.lags()[table].events == 3
