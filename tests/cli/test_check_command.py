"""`check` on any folder, its forms of output, and accepted findings."""

import json
import subprocess
import sys

import pytest
from support import write_files

import rollhouse

WRONG = """CREATE TABLE t (k UInt8, x UInt32) ENGINE = MergeTree ORDER BY k;
CREATE TABLE {0} (k UInt8, n UInt64) ENGINE = SummingMergeTree ORDER BY k;
CREATE MATERIALIZED VIEW to_{0} TO {0} AS SELECT k, uniq(x % 100) AS n FROM t GROUP BY k;"""


def check(folder, *words):
    done = subprocess.run(
        [sys.executable, "-m", "rollhouse", "check", *words], cwd=folder, capture_output=True, text=True
    )
    return done.returncode, done.stdout


def test_a_folder_needs_no_project_and_one_mistake_hides_no_other(tmp_path):
    write_files(tmp_path, {"db/a b,c.sql": WRONG.format("sums"), "db/z.sql": "CREATE TABLE u (x Whole) ENGINE = Null"})
    status, output = check(tmp_path, "db", "--format", "sarif")
    results = json.loads(output)["runs"][0]["results"]
    places = [each["locations"][0]["physicalLocation"] for each in results]
    assert (status, [each["ruleId"] for each in results]) == (1, ["not-additive", "invalid-sql"])
    assert places[0] == {"artifactLocation": {"uri": "db/a%20b%2Cc.sql"}, "region": {"startLine": 3}}
    status, output = check(tmp_path, "db/a b,c.sql", "--format", "github")
    annotation, _ = output.splitlines()
    assert annotation.startswith("::error file=db/a b%2Cc.sql,line=3,title=not-additive::")
    assert "x %25 100" in annotation
    assert [path.name for path in tmp_path.iterdir()] == ["db"]
    status, output = check(tmp_path, "db", "--accept")
    assert (status, output.splitlines()[-1]) == (1, "1 error, 0 warnings, 1 accepted")


def test_a_value_from_the_environment_is_never_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("SALT", "sword-fish")
    sql = WRONG.format("sums").replace("x % 100", "sipHash64('${SALT}', x)")
    write_files(tmp_path, {"schema/1.sql": sql, "rollhouse.toml": "[placeholders]\n'${SALT}' = { env = 'SALT' }"})
    with rollhouse.open(tmp_path) as house:
        shown = str(house.plan())
        write_files(tmp_path, {"schema/2.sql": "CREATE USER u IDENTIFIED BY ${SALT}"})
        shown += str(house.check(accept=True, with_accepted=True)) + (tmp_path / "accepted-findings.toml").read_text()
    assert "sipHash64('${SALT}'" in shown
    assert "sword" not in shown


def test_accepted_findings_survive_moves_and_go_stale(tmp_path):
    toml = "schema_paths = 'db'\n[placeholders]\n'?T' = 'sums'\n[targets.prod]\nurl = 'http://127.0.0.1:9'\nplaceholders = { '?T' = 'theirs' }"
    write_files(tmp_path, {"db/1.sql": WRONG.format("?T"), "rollhouse.toml": toml})
    assert [each.object for each in rollhouse.check_files(tmp_path / "db", target="prod")] == ["default.to_theirs"]
    assert rollhouse.check_files(tmp_path, accept=True) == []
    (tmp_path / "db" / "1.sql").unlink()
    write_files(tmp_path, {"db/moved.sql": "\n\n" + WRONG.format("?T")})
    with rollhouse.open(tmp_path) as house:
        assert house.apply().notes == ()
        write_files(tmp_path, {"db/next.sql": WRONG.format("more").partition(";")[2] + "DROP VIEW to_sums"})
        with pytest.raises(rollhouse.SchemaError, match="adds up n"):
            house.apply()
    found = [(each.rule, each.object, each.line) for each in rollhouse.check_files(tmp_path)]
    assert found == [("not-additive", "default.to_more", 3), ("stale-acceptance", "default.to_sums", 4)]
