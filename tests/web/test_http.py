import gzip
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import jwt
import pytest
from support import assert_bets_exact, bets_schema, cli, count, lines, make_bets, wait_for
from versions import needs_overlapping_queries

SECRET = "0123456789abcdef" * 2


def test_bodies_of_each_form_and_clear_refusals(serve):
    run, house = serve(bets_schema(), "[http]\nmax_body_mb = 1")
    bets = make_bets(11)
    csv = "Amount;At;ID;Sport\n" + "".join(f"{b['amount']};{b['at']};{b['id']};{b['sport']}\n" for b in bets[6:8])
    replies = [
        run.post("bets", b"\n".join([*lines(bets[:2]), b"{broken"]), content_type="application/x-ndjson"),
        run.post("default.bets", json.dumps(bets[2:4]), content_type="application/x-www-form-urlencoded"),
        run.post("bets", gzip.compress(json.dumps(bets[4:6], indent=2).encode()), content_encoding="gzip"),
        run.post("bets", csv.encode("utf-16"), content_type="text/csv"),
        run.post("bets", b""),
        run.post("bets", b'{"at": "\xff\xfe", "note": "\xc3\xa9"}\n' + lines(bets)[8]),
        run.post("bets", json.dumps({"data": bets[9:]}, indent=0)),
    ]
    assert [tuple(reply.json().values()) for reply in replies] == [
        (2, 1),
        (2, 0),
        (2, 0),
        (2, 0),
        (0, 0),
        (1, 1),
        (2, 0),
    ]
    assert [letter.origin for letter in house.dead_letters()] == ["HTTP request, line 3", "HTTP request, line 1"]
    large = b" " * (1 << 20) + b"{}"
    refusals = [
        (run.post("bet", b"{}"), 404, "did you mean default.bets?"),
        (run.post("rollhouse_dead_letter_log", b"{}"), 404, "belongs to Rollhouse"),
        (run.post("system.one`; DROP TABLE archive", b"{}"), 404, "there is no table"),
        (run.post("bets", b"sku\n1\n"), 400, "no field matches"),
        (run.post("bets", b"{}", content_type="text/csv; charset=rot13"), 400, "rot13"),
        (run.post("bets", b"{}", content_encoding="gzip"), 400, "gzip"),
        (run.post("bets", b"{}", content_encoding="br"), 415, "gzip"),
        (run.post("bets", large), 413, "1 MiB"),
        (run.post("bets", iter([large])), 413, "1 MiB"),
        (run.post("bets", gzip.compress(large * 50), content_encoding="gzip"), 413, "1 MiB"),
        (run.post("bets", b"{}", host="rebound.example"), 403, "local"),
        (run.post("bets", b"{}", origin="https://page.example"), 403, "local"),
    ]
    assert [(reply.status_code, words in reply.json()["error"]) for reply, _, words in refusals] == [
        (status, True) for _, status, _ in refusals
    ]
    with socket.create_connection(("127.0.0.1", run.http.base_url.port)) as endless:
        endless.sendall(b"GET /healthz HTTP/1.1\r\nPadding: " + b"x" * 70_000)
        assert b"larger than 64 KiB" in endless.recv(1000)
    whole = run.http.get("/healthz", headers={"Padding": "x" * 70_000})
    assert (whole.status_code, "larger than 64 KiB" in whole.text) == (400, True)
    assert "/v1/tables/{table}/rows" in run.http.get("/openapi.json").json()["paths"]
    with socket.create_connection(("127.0.0.1", run.http.base_url.port)) as stalled:
        stalled.sendall(b"POST /v1/tables/bets/rows HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
        run.http.get("/healthz")
        run.stop()
    assert_bets_exact(house, bets)


@pytest.mark.both
def test_requests_share_commits_and_a_key_counts_once(serve, start):
    run, house = serve(bets_schema())
    house.sql("SYSTEM STOP MERGES archive")
    groups = [make_bets(1 + n % 3, n * 10, days=1) for n in range(60)]

    def send(n):
        body = b"\n".join([*lines(groups[n]), *[b"oops"] * (n % 2)])
        return run.post("bets", body, idempotency_key=str(n)).json()

    expected = [{"accepted": len(groups[n]), "rejected": n % 2} for n in range(60)]
    with ThreadPoolExecutor(30) as pool:
        assert list(pool.map(send, sorted([*range(60)] * 2)))[::2] == expected
    assert count(house, "system.parts WHERE active AND table = 'archive'") < 50
    run.kill()
    run = start()
    assert send(7) == expected[7]
    assert run.post("bets", b"{}", idempotency_key="7").status_code == 422
    assert_bets_exact(house, [bet for group in groups for bet in group])
    assert count(house, "rollhouse_dead_letters") == 30


@needs_overlapping_queries
def test_a_writer_that_is_behind_gives_429_and_sigterm_drains(serve):
    run, house = serve(bets_schema(), "[http]\nmax_waiting_mb = 1")
    bets = make_bets(4)
    with ThreadPoolExecutor(5) as pool:
        pool.submit(house.sql, "SYSTEM FLUSH LOGS; SELECT sleep(3)")
        wait_for(lambda: count(house, "system.processes WHERE query LIKE 'SELECT sleep%'"), 1)
        replies = [pool.submit(run.post, "bets", line + b" " * 400_000) for line in lines(bets)]
        wait_for(lambda: sum(reply.done() for reply in replies) >= 2, True)
        run.stop()
    statuses = [reply.result().status_code for reply in replies]
    assert set(statuses) == {200, 429}
    assert replies[statuses.index(429)].result().headers["retry-after"] == "1"
    assert_bets_exact(house, [bet for bet, status in zip(bets, statuses, strict=True) if status == 200])


def test_a_fault_gives_503_and_the_same_request_works_later(serve):
    run, house = serve(bets_schema())
    house.sql("RENAME TABLE daily TO away")
    body = json.dumps(make_bets(3))
    assert run.post("bets", body, idempotency_key="k").status_code == 503
    house.sql("RENAME TABLE away TO daily")
    assert run.post("bets", body, idempotency_key="k").json() == {"accepted": 3, "rejected": 0}
    assert_bets_exact(house, make_bets(3))


def test_tokens(serve, tmp_path):
    secret = {"ROLLHOUSE_JWT_SECRET": SECRET}
    run, house = serve(bets_schema(), env=secret)
    later = int(time.time()) + 600
    tokens = [
        ("", 401),
        (jwt.encode({"scope": "write", "exp": later}, SECRET[::-1]), 401),
        (jwt.encode({"scope": "write", "exp": later}, None, "none"), 401),
        (jwt.encode({"scope": "write", "exp": later - 1200}, SECRET), 401),
        (jwt.encode({"scope": "write"}, SECRET), 401),
        (jwt.encode({"scope": "read overwrite", "exp": later}, SECRET), 403),
        (jwt.encode({"scope": "admin", "exp": later}, SECRET), 200),
        (cli(tmp_path, "token", "--scope", "read write", env=secret).stdout.strip(), 200),
    ]
    body = json.dumps(make_bets(1))
    found = [run.post("bets", body, authorization=f"Bearer {token}".strip()).status_code for token, _ in tokens]
    assert found == [status for _, status in tokens]
    assert count(house, "archive") == 2
    assert [run.http.get(path).status_code for path in ("/healthz", "/openapi.json")] == [200, 401]


@pytest.mark.embedded
def test_run_refuses_to_start_with_a_reason(serve, tmp_path):
    run, _ = serve(bets_schema())
    assert "already running" in cli(tmp_path, "run", "--port", "0", expect=2).stderr
    run.stop()
    assert "ROLLHOUSE_JWT_SECRET" in cli(tmp_path, "run", "--host", "0.0.0.0", expect=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in cli(tmp_path, "run", "--port", taken.getsockname()[1], expect=2).stderr
    (tmp_path / "schema" / "main.sql").write_text("CREATE TABLE new (x UInt8) ENGINE = Null")
    assert "rollhouse apply" in cli(tmp_path, "run", "--port", "0", expect=2).stderr
