"""`init --from`, as far as the numbers that the new project gives."""

from decimal import Decimal

import pytest

import rollhouse
from rollhouse.cli import run_command
from rollhouse.errors import InputError
from rollhouse.project.template import write_project

pytestmark = pytest.mark.embedded

SAMPLE = """;When;Total;total;select;Город;"a'`\\ */ -- ""x\x1b";Cost;Stock
0;01/03/2026 10:00:00.250;1.234;0,5;1;Прага;a;1.000,50 €;NA
1;01/03/2026 11:00:00.000;2;1,25;2;Прага;a;;3
2;02/03/2026 10:00:00.000;3;2;3;Брно;a;5 €;4
"""


@pytest.fixture
def init(capsys, monkeypatch):
    """Runs the command in this process, and gives its status and all that it printed."""

    def init(*args):
        monkeypatch.setattr("sys.argv", ["rollhouse", "init", *map(str, args)])
        with pytest.raises(SystemExit) as ended:
            run_command()
        return ended.value.code or 0, "".join(capsys.readouterr())

    return init


def test_a_project_from_an_awkward_sample_is_sound_and_exact(tmp_path, init):
    sample, project = tmp_path / "2026 Rides.csv", tmp_path / "project"
    sample.write_text(SAMPLE)
    assert init(project, "--from", sample, "--date-order", "dmy")[0] == 0
    table = "data_2026_rides"
    with rollhouse.open(project) as house:
        assert house.check() == []
        assert [each.failure for each in house.test()] == [None]
        schema = project / f"schema/{table}.sql"
        schema.write_text((sql := schema.read_text()).replace("sum(cost)", "sum(cost) * 2"))
        assert "the rows differ" in house.test()[0].failure
        schema.write_text(sql)

        house.apply()
        report = house.load(table, sample)
        assert (report.stored, report.rejected, report.ignored) == (3, 0, {})
        measures = ["events", "sum_total_2", "sum_total", "total_cost", "average_stock"]
        answer = house.query(table, measures, grain="day")
        assert [(row[0].day, *row[1:]) for row in answer.rows] == [
            (1, 2, 1236, Decimal("1.75"), Decimal("1000.50"), 3),
            (2, 1, 3, 2, 5, 4),
        ]
        assert [each.table for each in answer.read] == [f"{table}_by_day"]
        wrong = [{"When": "1955-03-01 10:00:00"}, {"When": "2026-03-01 10:00:00", "Stock": "many"}]
        assert house.insert(table, wrong).rejected == 2


def test_nothing_is_written_over_a_project_or_for_bad_input(tmp_path, init):
    (sample := tmp_path / "rides.csv").write_text("a,a\n1,2\n")
    (tmp_path / "rollhouse.toml").write_text("# mine\n")
    for args, message in [
        ([tmp_path, "--from", sample], "rollhouse.toml exists already"),
        ([tmp_path / "new", "--from", sample], "rides.csv: the header has 'a' twice"),
        ([tmp_path / "new", "--from", sample, "--date-order", "ymd"], "--date-order"),
        ([tmp_path / "new", "--from", sample, "--template", "shop"], "either --template or --from"),
        ([tmp_path / "new", "--decimal-mark", ","], "--decimal-mark needs a sample"),
    ]:
        status, output = init(*args)
        assert status == 2 and message in output
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "rides.csv": "a,a\n1,2\n",
        "rollhouse.toml": "# mine\n",
    }


def test_a_project_that_cannot_be_written_whole_leaves_no_part(tmp_path):
    (tmp_path / "tests").write_text("a file")
    with pytest.raises(InputError, match="cannot write"):
        write_project(tmp_path, {"schema/a.sql": b"", "tests/a.toml": b""})
    assert [path.name for path in tmp_path.iterdir()] == ["tests"]
