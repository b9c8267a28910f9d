"""A real Prometheus scrapes `run` over TLS with a token, and fires the rules that the manual ships."""

import json
import re
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import httpx
import jwt
import pytest
from certificates import write_certificate
from support import bets_schema, kafka_engine, lines, make_bets, produce, wait_for, write_project

import rollhouse

pytestmark = pytest.mark.clients

ROOT = Path(__file__).parents[2]
PROMETHEUS, RULES = ROOT / ".venv/clients/prometheus/bin/prometheus", ROOT / "docs/alerts.yml"
SECRET = "0123456789abcdef" * 2
TOML = 'alerts.min_free_disk_mb = 1_000_000_000_000\nsources.quiet.max_silence = "1s"'


def test_each_shipped_rule_fires(deploy, start, broker, tmp_path, monkeypatch, request):
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)
    broker.create_topic("events", 1)
    sql = bets_schema(kafka_engine()) + "CREATE TABLE quiet (n UInt8) ENGINE = MergeTree ORDER BY n;"
    with deploy(sql, TOML) as house:
        house.insert("bets", make_bets(20))
        house.sql("DELETE FROM daily WHERE day > '2026-01-27'")
        house.verify()
        house.pause("bets")
        house.pause("archive_view")
        journal = house._access.owner.target.journal
        long_ago = (journal.verdicts.set(name, each._replace(at=1)) for name, each in journal.verdicts.all().items())
        journal.commit([*long_ago, journal.last_backup.set((1.0, "/backups"))])
    produce(broker, "events", lines(make_bets(1)), timestamp=int(time.time() - 600) * 1000)
    write_project(tmp_path, sql + "CREATE TABLE later (n UInt8) ENGINE = Null")
    run = start(env={"ROLLHOUSE_JWT_SECRET": SECRET}, options=write_certificate(tmp_path))

    (tmp_path / "rules.yml").write_text(re.sub(r"for: \w+", "for: 1s", RULES.read_text()))
    job = {
        "job_name": "rollhouse",
        "scheme": "https",
        "tls_config": {"ca_file": "cert.pem"},
        "authorization": {"credentials": jwt.encode({"scope": "read", "exp": time.time() + 600}, SECRET)},
        "static_configs": [{"targets": [run.http.base_url.netloc.decode()]}],
    }
    each_second = {"scrape_interval": "2s", "evaluation_interval": "500ms"}
    # The second file is the original. Prometheus refuses to start if that has a mistake.
    config = {"global": each_second, "rule_files": ["rules.yml", str(RULES)], "scrape_configs": [job]}
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with (tmp_path / "prometheus.log").open("w") as log:
        prometheus = subprocess.Popen([PROMETHEUS, f"--web.listen-address={address}"], cwd=tmp_path, stderr=log)
    request.addfinalizer(lambda: (prometheus.kill(), prometheus.wait()))
    fired = {}

    def not_fired():
        assert prometheus.poll() is None, (tmp_path / "prometheus.log").read_text()
        with suppress(httpx.TransportError, json.JSONDecodeError):
            for each in run.http.get(f"http://{address}/api/v1/alerts").json()["data"]["alerts"]:
                if each["state"] == "firing":
                    fired.setdefault(each["labels"]["alertname"], set()).add(each["annotations"]["summary"])
        time.sleep(0.2)
        return set(re.findall(r"alert: (\w+)", RULES.read_text())) - fired.keys()

    wait_for(lambda: not_fired() and "RollhouseTableDiffers" in fired, True)
    with rollhouse.open(tmp_path) as house:
        house.insert("quiet", [{"n": 300}])
    wait_for(lambda: not_fired() - {"RollhouseDown"}, set())
    assert "RollhouseDown" not in fired
    run.stop()
    wait_for(not_fired, set())
    assert fired["RollhouseSilent"] == {"quiet has had no event for longer than its `max_silence`"}
    assert fired["RollhouseNeedsAttention"] == {"A problem of the kind paused lasts; run `rollhouse status`"}
    assert not [text for texts in fired.values() for text in texts if "error expanding" in text or "<no value>" in text]
