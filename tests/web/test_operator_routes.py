"""The routes behind the console's actions: who may call them, what they hide, and what they note."""

import base64
import sqlite3
import time
from contextlib import closing

import jwt
import pytest
from support import count, wait_for, write_dataset

SECRET = "a secret that is long enough for HS256"
MASKED = 'table = "pay"\nmeasures.n = "count()"\ndimensions.card = { sql = "card", mask = { keep_last = 2 } }'
SQL = """CREATE TABLE queue (number String, n UInt8) ENGINE = Null;
CREATE TABLE pay (card String, n UInt8) ENGINE = MergeTree ORDER BY n;
CREATE MATERIALIZED VIEW paying TO pay AS SELECT number AS card, n FROM queue;
CREATE MATERIALIZED VIEW cards ENGINE = SummingMergeTree ORDER BY card AS SELECT card, count() AS c FROM pay GROUP BY card;
CREATE TABLE clicks (page String, n UInt8) ENGINE = MergeTree ORDER BY n;
CREATE MATERIALIZED VIEW pages ENGINE = MergeTree ORDER BY id AS SELECT toUInt64(page) AS id FROM clicks"""
ACTIONS = {
    "/v1/verify": {},
    "/v1/pause": {"name": "pages"},
    "/v1/resume": {"name": "pages"},
    "/v1/dead-letters/retry": {},
    "/v1/dead-letters/purge": {},
}


def bearer(scope, **claims):
    return {"Authorization": "Bearer " + jwt.encode({"scope": scope, "exp": time.time() + 600, **claims}, SECRET)}


def send_bad_events(house):
    house.insert("queue", [{"number": "4111222", "n": 1}, {"number": "4111333", "n": 300}])
    house.insert("clicks", [{"page": "7", "n": 1}, {"page": "/home", "n": 1}])


def test_actions_need_admin_and_a_mask_hides_only_what_it_touches(serve, tmp_path):
    write_dataset(tmp_path, "pay", MASKED)
    run, house = serve(SQL, env={"ROLLHOUSE_JWT_SECRET": SECRET})
    send_bad_events(house)
    for headers, status in [({}, 401), (bearer("read write sql unmask"), 403), (bearer("admin", tenant="a"), 403)]:
        assert {run.http.post(path, json=body, headers=headers).status_code for path, body in ACTIONS.items()} == {
            status
        }
        assert run.http.get("/v1/dead-letters/events", headers=headers).status_code == status
    query = {"query": "SELECT 1"}
    tokens = bearer("admin unmask"), bearer("sql", tenant="a"), bearer("sql")
    assert [run.http.post("/v1/sql", json=query, headers=each).status_code for each in tokens] == [403, 403, 200]

    def letters(scope, **params):
        return run.http.get("/v1/dead-letters/events", params=params, headers=bearer(scope)).json()

    click, payment = letters("admin")["events"]
    assert (b"/home" in base64.b64decode(click["payload_base64"]), payment["payload_base64"]) == (True, None)
    assert [letters(scope, search="4111")["count"] for scope in ("admin", "admin unmask")] == [0, 1]
    assert letters("admin", search="/HOME")["count"] == 1
    assert "/home" in run.http.get("/v1/status", headers=bearer("admin")).text
    assert "/home" not in run.http.get("/v1/status", headers=bearer("read")).text

    house.sql("TRUNCATE TABLE cards")
    admin = bearer("admin")
    assert "4111222" in run.http.post("/v1/verify", json={}, headers=bearer("admin unmask")).text
    house.pause("paying")  # What it would write is still masked.
    replies = [
        run.http.get(f"/v1/dead-letters{path}", headers=admin) for path in ("", "/events", f"/events/{payment['id']}")
    ]
    replies += [run.http.post(path, json=body, headers=admin) for path, body in ACTIONS.items()]
    assert [each.status_code for each in replies] == [200] * 8
    assert [each.url.path for each in replies if "4111" in each.text] == []
    assert (replies[3].json()["ok"], replies[-1].json()) == (False, {"purged": 2})


def test_without_a_secret_errors_are_shown_but_no_other_site_can_act(serve, tmp_path):
    write_dataset(tmp_path, "pay", MASKED)
    run, house = serve(SQL, 'http.cors_origins = ["https://dashboard.example"]')
    send_bad_events(house)
    assert "300" in run.http.get("/v1/dead-letters").json()["groups"][-1]["example"]
    for origin in ("https://dashboard.example", "https://elsewhere.example", "null"):
        headers = {"Origin": origin}
        replies = [run.http.post(path, json=body, headers=headers) for path, body in ACTIONS.items()]
        replies += [
            run.http.post("/v1/sql", json={"query": "SELECT 1"}, headers=headers),
            run.http.get("/v1/dead-letters/events", headers=headers),
        ]
        assert {each.status_code for each in replies} == {403}
        assert "300" not in run.http.get("/v1/dead-letters", headers=headers).json().get("groups", [{}])[-1].get(
            "example", ""
        )
    for body, status in [
        (b"", 400),
        (b'{"sorce": "clicks"}', 400),
        (b'{"source": ""}', 400),
        (b"[" * 100_000, 400),
        (b" " * (2 << 20), 413),
    ]:
        assert run.http.post("/v1/dead-letters/purge", content=body).status_code == status
    assert run.http.post("/v1/dead-letters/purge", json={"search": "it's \\"}).json() == {"purged": 0}
    assert run.http.post("/v1/dead-letters/purge", json={"source": "clicks"}).json() == {"purged": 1}
    assert run.http.post("/v1/pause", json={"name": "nothing"}).status_code == 400

    def sql(query):
        return run.http.post("/v1/sql", json={"query": query}).json()

    many = sql("SELECT number FROM numbers(2000000) FORMAT CSV")
    assert (many["rows"], many["truncated"]) == ([[str(n)] for n in range(1000)], True)
    assert sql("SELECT number FROM numbers(1000)")["truncated"] is False
    assert sql("SELECT '\\xff' AS a WHERE 0")["columns"] == ["a"]
    for query in (
        "INSERT INTO clicks VALUES ('1', 1)",
        "TRUNCATE TABLE clicks",
        "SELECT * FROM file('rollhouse.toml')",
        "SELEC",
    ):
        assert list(sql(query)) == ["error"]
    assert count(house, "clicks") == 1


@pytest.mark.embedded
def test_the_history_outlasts_a_restart_and_keeps_a_day(serve, start, tmp_path):
    run, house = serve("CREATE TABLE t (n UInt8) ENGINE = MergeTree ORDER BY n")
    path = tmp_path / ".rollhouse/history/embedded.db"

    def points(run):
        return run.http.get("/v1/history").json()["sources"].get("t", [])

    wait_for(lambda: bool(points(run)), True)
    house.insert("t", [{"n": 1}] * 40 + [{"n": 300}] * 2)
    wait_for(lambda: points(run)[-1]["dead_letters"], 2)
    run.stop()
    with closing(sqlite3.connect(path)) as file, file:
        assert file.execute("SELECT sum(events), sum(commits) FROM samples").fetchone() == (42, 1)
        long_ago = (int(time.time()) // 300 - 240) * 300
        old = [
            (long_ago + 10, 10, 50, 3, 1, 0.5, 0.5),
            (long_ago + 20, 30, 30, 9, 3, 0.3, 0.2),
            (long_ago - 86400, 1, 1, 1, 1, 1, 1),
        ]
        file.executemany("INSERT INTO samples VALUES (?, 't', ?, ?, ?, NULL, 0, ?, ?, ?)", old)
    first, *later = points(start())
    assert first == {
        "start": long_ago,
        "rate": 2,
        "lag": 9,
        "lag_seconds": None,
        "commit_seconds": 0.2,
        "slowest_commit_seconds": 0.5,
        "dead_letters": 0,
    }
    assert later[-1]["dead_letters"] == 2
