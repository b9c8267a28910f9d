"""Who may use ClickHouse's interface, and that SQL from it reaches nothing but the project's objects."""

import re

import httpx
import pytest

pytestmark = pytest.mark.xdist_group("interface")

ESCAPES = [
    # Files, the network and the environment
    "SELECT * FROM file('FILE', LineAsString)",
    "SELECT file('FILE')",
    "SELECT FILE('FILE')",
    "SELECT * FROM 'FILE'",
    "SELECT * FROM `FILE`",
    "SELECT * FROM {file:Identifier}",
    "DESCRIBE file('FILE', CSVWithNames)",
    "SELECT 1 IN file('FILE', LineAsString)",
    "SELECT 1 IN format(Values, 'x String', '(file(''FILE''))')",
    "SELECT * FROM format(Values, 'x String', '(file(''FILE''))')",
    "SELECT b FROM values('a Int8, b String ALIAS file(''FILE'')', 1)",
    "SELECT b FROM values(concat('a Int8, b String ALIAS ', 'file(''FILE'')'), 1)",
    "WITH 'a Int8, b String ALIAS file(''FILE'')' AS tuple SELECT b FROM values(tuple, 1)",
    "SELECT * FROM values({tuple:String}, 1)",
    "SELECT * FROM numbers(length(file('FILE')))",
    "SELECT * FROM view(SELECT file('FILE'))",
    "SELECT arrayMap(file, ['FILE'])",
    "SELECT * APPLY file FROM (SELECT 'FILE')",
    "SELECT * APPLY (x -> file(x)) FROM (SELECT 'FILE')",
    "SELECT 1 ORDER BY 1 LIMIT length(file('FILE'))",
    "SELECT count() OVER (PARTITION BY file('FILE'))",
    "SELECT quantile(length(file('FILE')))(1)",
    "SHOW TABLES WHERE throwIf(1, file('FILE'))",
    "EXPLAIN SELECT file('FILE')",
    "SELECT * FROM (EXPLAIN SELECT file('FILE'))",
    "SELECT * FROM eval('SELECT file(''FILE'')')",
    "SELECT * FROM url('URL/ping', LineAsString)",
    "SELECT hostName()",
    "SELECT getSetting('format_avro_schema_registry_url')",
    "SELECT data_paths FROM system.tables",
    "SELECT 1 INTO OUTFILE 'FILE.out'",
    "EXPLAIN SELECT 1 INTO OUTFILE 'FILE.out'",
    "DESCRIBE orders INTO OUTFILE 'FILE.out'",
    "EXISTS orders INTO OUTFILE 'FILE.out'",
    "SHOW TABLES INTO OUTFILE 'FILE.out'",
    # Objects that are not the project's
    "SELECT * FROM private",
    "SELECT * FROM rollhouse_seen_keyed",
    "SELECT * FROM rollhouse_state.dead_letters",
    "SELECT * FROM system.processes",
    "SELECT * FROM merge('private')",
    "SELECT 'classified' IN private",
    "SELECT 'classified' IN default.private FROM orders AS default",
    "SELECT globalNullIn('classified', private)",
    "SELECT inIgnoreSet('classified', private)",
    "WITH private AS words SELECT 'classified' IN words",
    "WITH private AS default SELECT 'classified' IN default.words",
    "WITH private AS rollhouse_with_c SELECT 'classified' IN c, (WITH c AS (SELECT 1) SELECT 1)",
    "WITH private AS p SELECT 'classified' IN p",
    "SELECT * FROM private, (WITH private AS (SELECT 1) SELECT 1) AS other",
    "WITH private AS (SELECT * FROM private) SELECT * FROM private",
    "WITH private AS (SELECT * FROM orders), orders AS (SELECT * FROM private) SELECT * FROM private",
    "SELECT dictGet('private_names', 'y', '')",
    "SELECT dictGet(concat('private_', 'names'), 'y', '')",
    "SELECT * FROM dictionary(private_names)",
    "SELECT private_function(1)",
    "SELECT arrayMap(private_function, [1])",
    "SHOW CREATE TABLE private",
    "DESCRIBE private",
    "SHOW PROCESSLIST",
    # Settings and limits
    "SELECT 1 SETTINGS max_execution_time = 0",
    "SELECT 1 FORMAT CSV SETTINGS max_execution_time = 100",
    "SELECT * FROM (SELECT 1 SETTINGS max_memory_usage = '1000G')",
    "SELECT 1 SETTINGS max_rows_to_read = DEFAULT",
    "SELECT 1 SETTINGS timeout_overflow_mode = 'break'",
    "SELECT 1 SETTINGS format_display_secrets_in_show_and_select = 1",
    "SELECT 1 FORMAT Template SETTINGS format_template_row = 'FILE'",
    "SELECT 1 AS a FORMAT Protobuf SETTINGS output_format_schema = 'FILE.out'",
    "SELECT * FROM countries SETTINGS additional_table_filters = {'countries': 'throwIf(1, file(''FILE''))'}",
    "SELECT * FROM system.columns SETTINGS additional_table_filters = {'system.columns': 'toInt8(comment)'}",
    "SET max_execution_time = 0",
    # Other statements
    "SELECT 1; DROP TABLE words",
    "EXISTS orders; DROP TABLE words",
    "DROP TABLE words",
    "SELECT 1 PARALLEL WITH DROP TABLE words",
    "EXPLAIN AST DROP TABLE words",
    "CREATE TABLE IF NOT EXISTS other (x Int8) ENGINE = Memory",
    "SYSTEM STOP MERGES",
    "INSERT INTO words VALUES ('a'); DROP TABLE words",
    "INSERT INTO words VALUES ('a'), (file('FILE'))",
    "INSERT INTO orders (tags) VALUES ([lower(file('FILE'))])",
    "INSERT INTO words VALUES ((SELECT x FROM private))",
    "INSERT INTO words VALUES ('classified' IN private)",
    "INSERT INTO words VALUES (dictGet('private_names', 'y', ''))",
    "INSERT INTO words SELECT x FROM private",
    "INSERT INTO words FROM INFILE 'FILE' FORMAT LineAsString",
    "INSERT INTO FUNCTION file('FILE.out') VALUES (1)",
    "INSERT INTO private VALUES ('a')",
    "INSERT INTO rollhouse_seen_keyed VALUES (1, now())",
]


def test_no_statement_reaches_beyond_the_project(interface, tmp_path):
    (file := tmp_path / "file").write_text("classified")
    before = interface.text("SELECT * FROM words")
    for escape in ESCAPES:
        sql = (
            escape.replace("'FILE", f"'{file}")
            .replace("`FILE", f"`{file}")
            .replace("URL", interface.run.clickhouse_url)
        )
        reply = interface.post(sql, param_file=str(file))
        # Only a second statement may be a mistake of syntax, and not a refusal.
        assert ";" in sql or re.search(
            r"\((ACCESS_DENIED|UNKNOWN_TABLE|UNKNOWN_IDENTIFIER|READONLY|SETTING_CONSTRAINT_VIOLATION)\)", reply.text
        ), (sql, reply.text)
        assert 400 <= reply.status_code < 500 and reply.text.count("classified") <= 2 * sql.count("classified"), (
            sql,
            reply.text,
        )
    assert (interface.text("SELECT * FROM words"), [*tmp_path.iterdir()]) == (before, [file])
    assert interface.text("WITH 'private_names' AS names SELECT dictGet(names, 'name', 1)") == "DE\n"
    for table in ("countries", "(SELECT * FROM countries)", "view(SELECT * FROM countries)", "default.countries"):
        assert "classified" not in interface.post(f"WITH private AS countries SELECT * FROM {table}").text
    for name in ("dialect", "role", "format_schema", "max_memory_usage", "max_rows_to_read", "output_format_schema"):
        assert interface.refusal("SELECT 1", **{name: "0"}) == "SETTING_CONSTRAINT_VIOLATION"


def test_a_query_that_has_passed_clears_no_other_with_its_numbers(interface):
    assert [interface.text(f"SELECT {n} + count() FROM countries FORMAT CSV") for n in (1, 20)] == ["2\n", "21\n"]
    for sql in ("SELECT * FROM `v-{}`", "SELECT 1 IN `v-{}`", "SELECT sleep(0) SETTINGS max_execution_time = {0}.0"):
        assert [interface.post(sql.format(n)).status_code == 200 for n in (1, 9)] == [True, False]


def test_system_tables_show_only_the_project(interface):
    objects = ["above", "countries", "days", "keyed", "kinds", "names", "orders", "totals", "v-1", "words"]
    for sql in [
        "SHOW TABLES",
        "SELECT name FROM system.tables",
        "SELECT DISTINCT table FROM system.columns UNION DISTINCT SELECT 'above'",
        "SELECT TABLE_NAME FROM INFORMATION_SCHEMA.TABLES",
        "SELECT system.tables.name FROM system.tables WHERE NOT throwIf(name = 'private')",
    ]:
        assert sorted(interface.text(sql).split()) == objects, sql
    assert interface.text("SELECT name FROM dictionaries", database="system") == "names\n"
    assert (
        interface.text("SHOW DATABASES")
        == interface.text("SELECT schema_name FROM information_schema.schemata")
        == "default\n"
    )
    assert (interface.text("EXISTS TABLE orders"), interface.text("EXISTS private")) == ("1\n", "0\n")
    assert interface.text("SELECT count() FROM system.functions WHERE name = 'private_function'") == "0\n"
    assert interface.refusal("SELECT 1", database="rollhouse_state") == "UNKNOWN_DATABASE"


def test_the_token_is_the_password_in_each_way(interface):
    token = interface.token("sql")
    with httpx.Client(
        base_url=interface.run.clickhouse_url, params={"query": "SELECT count() FROM countries"}, trust_env=False
    ) as http:
        ways = [
            {"auth": ("default", token)},
            {"params": {"password": token}},
            {"headers": {"X-ClickHouse-Key": token}},
            {"headers": {"Authorization": f"Bearer {token}"}},
        ]
        assert [http.get("/", **way).text for way in ways] == ["1\n"] * 4
        assert [http.get("/", **way).status_code for way in ({}, {"auth": ("default", token[:-2])})] == [401, 403]
        assert http.get("/ping").text == "Ok.\n"
    assert token not in interface.run.log


def test_reading_needs_the_scope_sql_and_no_claim(interface):
    for token in [
        interface.token("read unmask"),
        interface.token("admin"),
        interface.token("write"),
        *(interface.token("sql admin", **{claim: "a"}) for claim in ("tenant", "owner", "space")),
    ]:
        for sql in (
            "SELECT * FROM countries",
            "SHOW TABLES",
            "SHOW CREATE orders",
            "SELECT sleep(0)",
            "SELECT name FROM system.settings GROUP BY CUBE(name, type)",
            "SELECT dictGet(names, 'name', 1)",
            "DESCRIBE (SELECT 1 FROM orders)",
        ):
            assert interface.refusal(sql, token=token) == "ACCESS_DENIED", sql
    assert interface.refusal("SELECT version()", token=interface.token("read")) == "ACCESS_DENIED"
    assert interface.refusal("INSERT INTO words VALUES ('a')", token=interface.token("sql")) == "ACCESS_DENIED"
    assert (
        interface.run.http.get(
            "/v1/datasets", headers={"Authorization": f"Bearer {interface.token('sql')}"}
        ).status_code
        == 403
    )


def test_an_insert_keeps_to_the_scope_of_its_token(interface):
    token = interface.token("write", tenant="a")
    assert interface.text("DESCRIBE keyed", token=token).startswith("id\tUInt64")
    for first, format in [(10, "Native"), (20, "CSV")]:
        rows = interface.house.export(
            f"SELECT number + {first} AS id, ['a', 'b'][number + 1] AS tenant FROM numbers(2)", format=format
        )
        assert (
            interface.post(rows, token=token, query=f"INSERT INTO keyed FORMAT {format}").headers["Rollhouse-Rejected"]
            == "1"
        )
    assert interface.text("SELECT id, tenant FROM keyed WHERE id BETWEEN 10 AND 21 ORDER BY id") == "10\ta\n20\ta\n"
