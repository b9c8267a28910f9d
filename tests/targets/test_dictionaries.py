"""As whom a dictionary on a server reads its table, and what the user needs for that."""

import pytest
from support import emptied, write_project

import rollhouse
from rollhouse.sql.logins import Login
from rollhouse.sql.statement import Statement
from rollhouse.targets.server.engine import Server

pytestmark = pytest.mark.xdist_group("cluster")
PASSWORD = "it's s3cret"
SQL = """CREATE TABLE sports (id UInt64) ENGINE = MergeTree ORDER BY id;
    CREATE VIEW read_by AS SELECT id, currentUser() AS user FROM sports;
    CREATE DICTIONARY readers (id UInt64, user String) PRIMARY KEY id
    SOURCE(CLICKHOUSE(TABLE 'read_by')) LAYOUT(FLAT()) LIFETIME(0);"""
READER = "SELECT dictGet('default.readers', 'user', 1)"


@pytest.fixture(params=["server", "cluster"])
def server(request, tmp_path, monkeypatch):
    """A front, and a project whose target is that front with a user and a password."""
    front = request.getfixturevalue("node" if request.param == "cluster" else "front_process")
    front.control()
    emptied(front.url, monkeypatch)
    monkeypatch.delenv("ROLLHOUSE_URL")
    monkeypatch.setenv("ROLLHOUSE_TARGET", "t")
    monkeypatch.setenv("ROLLHOUSE_PASSWORD", PASSWORD)
    toml = f'[targets.t]\nurl = "{front.url.replace("//", "//analytics@")}"\n'
    write_project(tmp_path, SQL, toml + 'cluster = "main"' * (request.param == "cluster"))
    front.control(password=PASSWORD)
    yield front
    front.control()


def test_a_dictionary_reads_as_the_targets_user_whose_password_is_not_shown_or_kept(server, tmp_path):
    with rollhouse.open(tmp_path) as house:
        shown = [house.plan(), house.apply()]
        house.insert("sports", [{"id": 1}])
        assert (server.sql(READER), house.plan().steps, house.status().drift) == ("analytics\n", (), ())
        write_project(tmp_path, SQL.replace("FLAT", "HASHED"))
        shown += [house.plan(), house.apply(), house.status(), house.graph()]
        assert (server.sql(READER), house.plan().steps) == ("analytics\n", ())
        (tmp_path / "schema" / "main.sql").unlink()
        house.pull()
    pulled = "".join(path.read_text() for path in tmp_path.glob("schema/**/*.sql"))
    journal = server.sql("SELECT marks FROM rollhouse_state.journal")
    assert ("DICTIONARY" in pulled, "USER" in pulled, "DICTIONARY" in journal) == (True, False, True)
    assert "s3cret" not in repr(shown) + pulled + journal


@pytest.mark.parametrize(("server", "command"), [("server", "apply"), ("cluster", "insert")], indirect=["server"])
def test_a_login_that_no_longer_works_is_replaced(server, tmp_path, command):
    with rollhouse.open(tmp_path) as house:
        house.apply()
        house.insert("sports", [{"id": 1}])
        old = "DB 'default' USER 'analytics' PASSWORD 'former' QUOTA_KEY 'rollhouse')"
        server.sql(SQL.split(";")[2].replace("CREATE", "CREATE OR REPLACE").replace("'read_by')", f"'read_by' {old}"))
        with pytest.raises(rollhouse.EngineError, match="Authentication failed"):
            house.sql(READER)
        house.apply() if command == "apply" else house.insert("sports", [{"id": 2}])
        assert (server.sql(READER), house.plan().steps) == ("analytics\n", ())


@pytest.mark.parametrize("server", ["server"], indirect=True)
def test_an_error_that_quotes_the_password_is_shown_without_it(server, tmp_path):
    with rollhouse.open(tmp_path) as house:
        house.plan()
        with pytest.raises(rollhouse.EngineError, match="HIDDEN") as caught:
            house._access.owner.target.engine.execute("SELECT nothing, 'PASSWORD', 'it\\'s s3cret'")
    assert "s3cret" not in str(caught.value)


def test_only_a_source_on_this_server_that_names_no_user_gets_the_login(deploy):
    parser = deploy(SQL)._access.owner.target.engine.parser
    for source, gets_it in [
        ("CLICKHOUSE(TABLE 't')", True),
        ("clickhouse(QUERY 'SELECT 1' HOST 'localhost')", True),
        ("CLICKHOUSE(TABLE 't' USER 'reader')", False),
        ("CLICKHOUSE(TABLE 't' HOST 'elsewhere.invalid')", False),
        ("CLICKHOUSE(TABLE 't' HOST concat('else', 'where'))", False),
        ("CLICKHOUSE(TABLE 't' PORT 9001)", False),
        ("CLICKHOUSE(NAME collection)", False),
        ("MYSQL(TABLE 't')", False),
    ]:
        sql = f"CREATE DICTIONARY d (id UInt64) PRIMARY KEY id SOURCE({source}) LAYOUT(FLAT()) LIFETIME(0)"
        written = Statement.parse(parser, sql, "default")
        sent = written.with_login(Login("u", "s3cret"))
        assert ("s3cret" in sent.sql, sent.without_added_login()) == (gets_it, written), source


def test_the_privileges_for_dictionaries_are_checked_if_there_are_any(front, tmp_path, monkeypatch):
    send = Server._send

    def without_dict_get(self, sql, *args, **options):
        return b"0" if sql.startswith("CHECK GRANT") and "dictGet" in sql else send(self, sql, *args, **options)

    monkeypatch.setattr(Server, "_send", without_dict_get)
    with rollhouse.open(write_project(tmp_path, SQL)) as house:
        with pytest.raises(rollhouse.ChangeRefusedError, match=r"the user needs dictGet on \*\.\*"):
            house.apply()
        assert front.sql("EXISTS sports") == "0\n"
        write_project(tmp_path, SQL.partition(";")[0])
        house.apply()
