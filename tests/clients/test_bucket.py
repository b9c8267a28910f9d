"""`load`, `files` and `backup` on SeaweedFS's S3, through a link that cuts connections."""

import gzip
import json
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import boto3
import pytest
from botocore.exceptions import BotoCoreError, ClientError
from support import cli, count, wait_for, write_project

import rollhouse
from rollhouse.ingest.sources.files import bucket

pytestmark = pytest.mark.clients

WEED = Path(__file__).parents[2] / ".venv/clients/seaweedfs/bin/weed"
LOGIN = {"accessKey": "reader", "secretKey": "sword-fish"}
TABLE = "CREATE TABLE t (n UInt32) ENGINE = MergeTree ORDER BY n"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def s3_port(tmp_path_factory):
    folder, ports = tmp_path_factory.mktemp("weed"), {}
    (folder / "s3.json").write_text(
        json.dumps({"identities": [{"name": "all", "credentials": [LOGIN], "actions": ["Admin"]}]})
    )
    for part in ("master", "volume", "filer", "s3"):
        ports |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
    options = {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": folder,
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
    }
    options |= {
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 50,
        "volume.minFreeSpace": 0,
        **ports,
    }
    with (folder / "log").open("w") as log:
        weed = subprocess.Popen(
            [WEED, "server", "-s3", *(f"-{k}={v}" for k, v in options.items())], cwd=folder, stderr=log
        )
    yield ports["s3.port"]
    weed.kill()
    weed.wait()


class Link:
    """Passes bytes on, and cuts the next `cuts` long answers in the middle."""

    def __init__(self, port):
        self.cuts, self._port, self.server = 0, port, socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, far = self.server.accept()[0], socket.create_connection(("127.0.0.1", self._port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass, args=ends, daemon=True).start()

    def _pass(self, source, sink):
        passed = 0
        with source, suppress(OSError):
            while data := source.recv(1 << 14):
                if self.cuts and (passed := passed + len(data)) > 100_000:
                    self.cuts -= 1
                    break
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def s3(s3_port, monkeypatch, tmp_path):
    """Gives a function that stores an object in a new bucket, the bucket's address, and the link."""
    login = {"AWS_ACCESS_KEY_ID": LOGIN["accessKey"], "AWS_SECRET_ACCESS_KEY": LOGIN["secretKey"]}
    for name, value in {
        **login,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    client, name = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{s3_port}"), f"b{free_port()}"

    def is_created():
        with suppress(BotoCoreError, ClientError):
            return bool(client.create_bucket(Bucket=name))

    wait_for(is_created, True)
    link = Link(s3_port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{link.server.getsockname()[1]}")
    monkeypatch.setattr(bucket, "_PAGE", 3)
    yield lambda key, data: client.put_object(Bucket=name, Key=key, Body=data), f"s3://{name}", link
    link.server.close()


def rows(numbers):
    return ("n\n" + "\n".join(map(str, numbers))).encode()


def test_load_takes_every_page_and_outlasts_a_cut(deploy, s3, tmp_path):
    house, (put, address, link) = deploy(TABLE), s3
    for n in range(8):
        put(f"in/day={n}/a b.csv.gz", gzip.compress(rows([n])))
    put("in/large.csv", rows(range(8, 100_000)))
    put("other/a.csv", rows([0, 0]))
    link.cuts = 1
    assert (house.load("t", f"{address}/in/*").stored, link.cuts) == (100_000, 0)
    assert cli(tmp_path, "load", "t", f"{address}/in/").stdout.count("already loaded") == 9
    refused = cli(
        tmp_path, "load", "t", f"{address}/in/*", env={"AWS_SECRET_ACCESS_KEY": "red-herring"}, expect=2
    ).stderr
    assert ("SignatureDoesNotMatch" in refused, "herring" in refused) == (True, False)


def test_a_bucket_is_followed_through_cuts_and_a_kill(deploy, start, s3):
    put, address, link = s3
    deploy(TABLE, f"[sources.t]\nfiles = '{address}/in/*.csv'").close()
    put("in/m.csv", rows(range(100_000)))
    link.cuts = 6  # More than the library tries by itself.
    run = start()
    house = deploy(TABLE)
    wait_for(lambda: count(house, "t"), 100_000)
    put("in/z.csv", rows([100_000]))
    run.kill()
    put("in/a.csv", rows([100_001]))
    put("in/m.csv", rows([*range(100_000), 100_002]))
    start()
    wait_for(lambda: house.sql("SELECT count(), uniqExact(n) FROM t").rows, [(100_003, 100_003)])


def test_a_backup_goes_to_a_bucket_and_comes_back(s3, tmp_path):
    put, address, link = s3
    place, total = f"{address}/nightly/", "SELECT count(), sum(n) FROM t"
    with rollhouse.open(write_project(tmp_path / "a", TABLE)) as house:
        house.apply()
        house.sql("INSERT INTO t SELECT number * 7919 % 1000003 FROM numbers(300000)")
        first = house.backup(place)
        house.insert("t", [{"n": 1}])
        assert house.backup(place).copied_bytes < first.bytes / 50
    with rollhouse.open(write_project(tmp_path / "b", TABLE)) as house:
        for other, words in [(f"{address}/other", "no finished backup"), ("s3://missing/x", "no finished backup")]:
            with pytest.raises(rollhouse.InputError, match=words):
                house.restore(other)
        link.cuts = 1
        house.restore(place)
        assert (link.cuts, house.sql(total).rows) == (0, [(300001, 1 + sum(n * 7919 % 1000003 for n in range(300000)))])
        put("nightly/backup.json", b"{}")
        with pytest.raises(rollhouse.InputError, match="is damaged"):
            house.backup(place)
    refused = cli(tmp_path / "b", "backup", place, env={"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, expect=2)
    assert "wrong-secret" not in refused.stderr
