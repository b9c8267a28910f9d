"""Six open-source products' schemas, and the small cases beside them, go in with no edit to their SQL."""

import random
import shutil
import tarfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import rollhouse
from rollhouse.sql.quoting import quote_all
from rollhouse.testing.sample_rows import make_rows

SHARED = Path(__file__).resolve().parent.parent.parent / "shared"
YESTERDAY = datetime.now(UTC).replace(hour=12, minute=0, second=0) - timedelta(days=1)  # No TTL has reached it.
# The rules of the errors in each.
ERRORS = {
    "clickpy": ["key-misses-group"],
    "lago": [],
    "openpanel": ["aggregate-not-merged"] * 3,
    "signoz_traces": ["reads-own-source"] * 3,
    "umami": ["distinct-per-insert", "key-misses-group", "reads-own-source"],
    "uptrace": [],
}
# Generated rows soon fill a set of a few names, which then cannot lack one.
SPAN = "INSERT INTO signoz_traces.signoz_index_v2 (timestamp, spanID, parentSpanID, serviceName, name) VALUES "
PROOFS = {"signoz_traces": [f"{SPAN} (now(), 'p', '', 'web', 'get')", f"{SPAN} (now(), 'c', 'p', 'store', 'read')"]}


@pytest.mark.parametrize("name", ERRORS)
def test_a_public_schema_is_deployed_and_verify_agrees_with_check(tmp_path, name):
    with tarfile.open(SHARED / "data/public-schemas.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    [folder] = tmp_path.rglob(name)
    with rollhouse.open(folder) as house:
        findings = house.check(accept=True, with_accepted=True)
        assert all(each.accepted for each in findings)
        assert sorted(each.rule for each in findings if each.severity == "error") == ERRORS[name]
        house.apply()
        assert house.plan().steps == ()
        pipeline = house._access.owner.target.deployed()
        send_rows(house, pipeline)
        for statement in PROOFS.get(name, ()):
            house.sql(statement)
        verdicts = {each.table: each for each in house.verify().tables}
        assert any(house.sql(f"SELECT count() FROM {table}").rows[0][0] for table in verdicts)

    def tables_with(severities):
        found = {each.object for each in findings if each.severity in severities}
        views = [
            view.destination for view in pipeline.views.values() if {str(view.name), str(view.destination)} & found
        ]
        return [each.short("default") for each in views], [each.short("default") for each in pipeline.below(views)]

    differing = {table for table, each in verdicts.items() if each.status == "differing"}
    wrong = {table for table in tables_with({"error"})[0] if verdicts[table].status != "not checkable"}
    assert wrong <= differing <= set(tables_with({"error", "warning"})[1])
    # Lago's views read Kafka tables, which keep no rows to compare with.
    assert any(each.keys for each in verdicts.values()) == (name != "lago")


def send_rows(house, pipeline):
    chance = random.Random(0)
    tables = [each for each in pipeline.tables.values() if each.has_parts or each.is_null]
    for table in (each for each in tables if not pipeline.views_into(each.name)):
        for _ in range(8 if pipeline.views_from(table.name) else 1):
            rows = make_rows(pipeline, table, chance, 12, around=YESTERDAY)
            for some in (rows[:4], rows[4:8], rows[8:], rows[:4]):
                values = ", ".join(f"({', '.join(row.values())})" for row in some)
                house.sql(f"INSERT INTO {table.name.sql} ({quote_all(some[0])}) VALUES {values}")
    for table in (each for each in tables if each.has_parts):
        house.sql(f"OPTIMIZE TABLE {table.name.sql} FINAL")


# What `check` says of each case, and then `verify` after its rows.
CASES = {
    "aggregating_plain_column": (["warning arbitrary-value"], True),
    "codec_in_nested": (["error invalid-sql"], None),
    "dependent_group_column": (["warning key-misses-group"], True),
    "dump_trailing_insert": (["warning data-not-moved"], True),
    "ever_seen_set": (["warning keeps-replaced-values"], False),
    "insert_select_crash": (["warning data-not-moved"], True),
    "placeholder": (["error invalid-sql"], None),
    "surplus_view_column": (["warning unused-result"], True),
    "ttl_hides_loss": ([], False),
}


@pytest.mark.parametrize("case", sorted((SHARED / "schema-cases").glob("*.sql")), ids=lambda path: path.stem)
def test_a_case_is_judged_rightly(tmp_path, case):
    findings, is_exact = CASES.get(case.stem, ([], True))
    (tmp_path / "schema").mkdir()
    shutil.copy(case, tmp_path / "schema")
    with rollhouse.open(tmp_path) as house:
        assert [f"{each.severity} {each.rule}" for each in house.check()] == findings
        if is_exact is None:
            return
        steps = [step.name for step in house.apply().steps]
        assert house.plan().steps == ()
        source = "bells" if "bells" in steps else case.read_text().partition("CREATE TABLE ")[2].partition(" ")[0]
        rows = case.with_suffix(".jsonl")
        for number, line in enumerate(rows.read_text().splitlines() if rows.exists() else []):
            (file := tmp_path / f"{number}.jsonl").write_text(line)
            assert house.load(source, file).stored == 1
        assert house.verify().ok == is_exact
