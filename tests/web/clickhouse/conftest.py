import time
from contextlib import closing

import httpx
import jwt
import pytest
from support import Run, write_project

import rollhouse

SECRET = "a secret that is long enough for HS256"
SCHEMA = """
    CREATE TABLE orders (id UInt64, at DateTime DEFAULT 0, country LowCardinality(String), amount Decimal(20, 2),
                         note Nullable(String) DEFAULT 'none', tags Array(String)) ENGINE = MergeTree ORDER BY id;
    CREATE MATERIALIZED VIEW totals ENGINE = SummingMergeTree ORDER BY country AS
    SELECT country, sum(amount) AS total, sum(throwIf(id = 666)) AS cursed FROM orders GROUP BY country;
    CREATE TABLE keyed (id UInt64, tenant String) ENGINE = MergeTree ORDER BY id;
    CREATE TABLE kinds (id UInt8, e Enum8('a' = 1), t DateTime64(3, 'Asia/Tokyo'), m Map(String, Array(Decimal(4, 1))),
                        p Tuple(x Int8, y Nullable(String)), b Bool) ENGINE = MergeTree ORDER BY id;
    CREATE TABLE words (word String DEFAULT 'none') ENGINE = MergeTree ORDER BY word;
    CREATE TABLE days (day Date) ENGINE = MergeTree ORDER BY day;
    CREATE VIEW `v-1` AS SELECT 1;
    CREATE VIEW above AS SELECT number FROM numbers(5) WHERE number > {least:UInt8};
    CREATE TABLE countries (id UInt64, name String) ENGINE = MergeTree ORDER BY id;
    CREATE DICTIONARY names (id UInt64, name String) PRIMARY KEY id SOURCE(CLICKHOUSE(TABLE countries)) LAYOUT(FLAT()) LIFETIME(0)"""
SETTINGS = """
    http.max_body_mb = 2
    queries = { max_seconds = 3, max_concurrent = 2, settings = { max_rows_to_read = 100000000000 } }
    sources.keyed = { unique = { key = ["id"] }, fields = { id = "payload.id" } }"""


class Interface:
    """`run --clickhouse-port` with a secret, and a Warehouse that forwards to it."""

    def __init__(self, run, house):
        self.run, self.house = run, house
        self.http = httpx.Client(
            base_url=run.clickhouse_url, timeout=60, trust_env=False, auth=("anyone", self.token("sql write"))
        )

    @staticmethod
    def token(scope, **claims):
        return jwt.encode({"scope": scope, "exp": int(time.time()) + 3600, **claims}, SECRET)

    def post(self, body, headers=None, token=None, **arguments):
        return self.http.post(
            "/", content=body, params=arguments, headers=headers, auth=("", token) if token else self.http.auth
        )

    def text(self, body, **arguments):
        reply = self.post(body, **arguments)
        assert reply.status_code == 200, reply.text
        return reply.text

    def refusal(self, body, **arguments):
        """The name of the error."""
        reply = self.post(body, **arguments)
        assert reply.status_code != 200 and reply.text.startswith(
            f"Code: {reply.headers['X-ClickHouse-Exception-Code']}. "
        ), reply.text
        return reply.text.rpartition(") (version")[0].rpartition("(")[2]

    def close(self):
        self.http.close()
        self.house.close()
        self.run.stop()
        self.run.kill()


@pytest.fixture(scope="session")
def interface(tmp_path_factory):
    """Shared by many tests, on the embedded engine. It also has objects that are not the project's."""
    project = write_project(tmp_path_factory.mktemp("interface"), SCHEMA, SETTINGS)
    (project / "datasets").mkdir()
    (project / "datasets/keyed.toml").write_text(
        'table = "keyed"\nmeasures = { n = "count()" }\nscope = { tenant = "tenant" }'
    )
    env = {"ROLLHOUSE_TARGET": "embedded", "ROLLHOUSE_JWT_SECRET": SECRET}
    with rollhouse.open(project, target="embedded") as house:
        house.apply()
    run = Run(project, env=env, options=["--clickhouse-port", "0"])
    with closing(Interface(run, rollhouse.open(project, target="embedded"))) as found:
        found.house.sql("""
            CREATE TABLE private (x String COMMENT 'classified') ENGINE = MergeTree ORDER BY x; INSERT INTO private VALUES ('classified');
            CREATE DICTIONARY private_names (x String, y String DEFAULT 'classified') PRIMARY KEY x SOURCE(NULL()) LAYOUT(COMPLEX_KEY_HASHED()) LIFETIME(0);
            CREATE VIEW `v-9` AS SELECT 'classified';
            CREATE FUNCTION private_function AS x -> 'classified'; INSERT INTO countries VALUES (1, 'DE')""")
        yield found
