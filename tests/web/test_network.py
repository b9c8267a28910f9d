"""TLS, an identity provider's tokens, and secrets that change while `run` runs."""

import asyncio
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import clickhouse_connect
import httpx
import jwt
import pytest
from certificates import write_certificate
from mock_provider import Provider
from support import wait_for, write_dataset

from rollhouse.errors import SettingsError
from rollhouse.project.service_settings import OidcSettings
from rollhouse.project.settings import read_settings
from rollhouse.web import tokens
from rollhouse.web.service import serve as serve_here
from rollhouse.web.token_checker import TokenChecker
from rollhouse.web.tokens import RefusedTokenError

OLD, NEW, COMMENT = "o" * 32, "n" * 32, "# a comment that is as long as a secret"


@pytest.fixture(scope="module")
def provider():
    with closing(Provider()) as provider:
        yield provider


def signed(secret, **claims):
    return jwt.encode({"scope": "read", "exp": time.time() + 600} | claims, secret)


def test_the_claims_of_each_provider_become_ours(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    stop = threading.Event()

    def read(token, **settings):
        checker = TokenChecker(tmp_path, OidcSettings(issuer=provider.issuer, audience="rollhouse", **settings))
        threading.Thread(target=checker.provider.follow, args=[stop], daemon=True).start()
        try:
            return {name: value for name, value in asyncio.run(checker.claims_of(token)).items() if value is not None}
        except (jwt.InvalidTokenError, RefusedTokenError) as error:
            return str(error)

    token, org = provider.token, {"claims": {"tenant": "https://a.io/org"}}
    keycloak = token(scope="admin", resource_access={"roll.house": {"roles": ["write", {}]}})
    entra = {"scope_claims": ["roles", "scp"], "scopes": {"read": ["Stats.Read", "Other"], "sql": "Stats.Sql"}}
    assert read(token(scope="openid read", scp=["sql"], tenant=7)) == {"scope": "read sql", "tenant": 7}
    assert read(keycloak, scope_claims="resource_access.roll.house.roles") == {"scope": "write"}
    assert read(token(roles=["Stats.Read", "admin"], scp="Stats.Sql"), **entra) == {"scope": "read sql"}
    assert read(token(scope="read", tenant="b", **{"https://a.io/org": ["a"]}), **org) == {
        "scope": "read",
        "tenant": "a",
    }
    assert read(token(scope="write"), **org) == "it lacks the claim https://a.io/org"
    assert read(token(scope="admin"), **org) == {"scope": "admin"}
    assert "not signed with a key" in read(token("shared", scope="admin"))
    stop.set()


def test_run_does_not_start_with_credentials_that_it_cannot_use(tmp_path, monkeypatch):
    def refusal(*files):
        with pytest.raises(SettingsError) as caught:
            serve_here(tmp_path, "127.0.0.1", 0, None, threading.Event(), tuple(tmp_path / each for each in files))
        return str(caught.value).replace(f"{tmp_path}/", "")

    write_certificate(tmp_path)
    (tmp_path / "key.pem").rename(tmp_path / "other.pem")
    write_certificate(tmp_path)
    assert refusal("cert.pem", "other.pem") == "other.pem is not the key of the first certificate in cert.pem"
    assert refusal("key.pem", "cert.pem") == "key.pem has no certificate in the PEM format"
    assert refusal("cert.pem", "none.pem") == "cannot read none.pem: No such file or directory"
    monkeypatch.setenv("ROLLHOUSE_JWT_SECRET_FILE", OLD)
    assert refusal() == "cannot read the file that ROLLHOUSE_JWT_SECRET_FILE names: No such file or directory"
    monkeypatch.setenv("ROLLHOUSE_JWT_SECRET_FILE", str(tmp_path / "cert.pem"))
    assert "should have a secret on each line" in refusal()
    monkeypatch.setenv("ROLLHOUSE_JWT_SECRET", OLD)
    assert "not both" in refusal()
    (tmp_path / "rollhouse.toml").write_text('http.oidc = { issuer = "http://id.example.com", audience = "a" }')
    with pytest.raises(SettingsError, match="the issuer needs https://"):
        read_settings(tmp_path)


@pytest.mark.embedded
def test_both_ports_follow_the_certificate_the_secrets_and_the_providers_keys(serve, provider, tmp_path, monkeypatch):
    (secrets := tmp_path / "secrets").write_text(f"{COMMENT}\n{OLD}\n")
    monkeypatch.setenv("ROLLHOUSE_JWT_SECRET_FILE", str(secrets))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write_dataset(tmp_path, "t", 'table = "t"\nmeasures.n = "count()"\nscope.tenant = "org"')
    toml = f'http.oidc = {{ issuer = "{provider.issuer}", audience = "rollhouse" }}'
    options = ["--clickhouse-port", "0", *write_certificate(tmp_path)]
    run, house = serve("CREATE TABLE t (org String) ENGINE = MergeTree ORDER BY org", toml, options=options)
    token, authority = provider.token, str(tmp_path / "cert.pem")
    http = httpx.Client(base_url=run.http.base_url, verify=ssl.create_default_context(cafile=authority), timeout=60)

    def status(token):
        return http.get("/v1/datasets", headers={"Authorization": f"Bearer {token}"}).status_code

    def sql_status(token):
        return http.post(run.clickhouse_url, content="SELECT 1", auth=("", token)).status_code

    def problems():
        time.sleep(0.5)
        return {each.kind for each in house.status().problem_details}

    login = {"password": token(scope="sql write"), "secure": True, "ca_cert": authority}
    client = clickhouse_connect.get_client(dsn=run.clickhouse_url, **login)
    client.insert("t", [["a"], ["b"], ["b"]])
    assert client.query("SELECT count() FROM t").result_rows == [(3,)]
    headers = {"Authorization": "Bearer " + token(scope="read", tenant="b")}
    assert http.post("/v1/datasets/t/query", json={"measures": ["n"]}, headers=headers).json()["rows"] == [{"n": 2}]
    assert (status(signed(OLD)), status(signed(OLD, scope="", scp="read")), status(token(scope="sql"))) == (
        200,
        403,
        403,
    )
    wrong = [token(scope="read", **{claim: value}) for claim in ("iss", "aud", "exp") for value in ("1", None)]
    wrong += [token("shared", scope="read"), token("new", "old", scope="read"), signed(COMMENT), "a.b.c"]
    wrong += [jwt.encode({"scope": "read", "iss": provider.issuer, "aud": "rollhouse", "exp": 2**32}, None, "none")]
    assert ({*map(status, wrong)}, {*map(sql_status, wrong)}) == ({401}, {403})

    # The secrets and the certificate change while the provider rotates its key.
    secrets.write_text(f"{NEW}\r\n{OLD}\r\n")
    write_certificate(tmp_path, days_left=1)
    provider.published, provider.fetches = ["new"], 0
    pool = ThreadPoolExecutor(20)
    wait_for(problems, {"certificate"})
    idle, http = (
        http,
        httpx.Client(base_url=run.http.base_url, verify=ssl.create_default_context(cafile=authority), timeout=60),
    )
    began = time.monotonic()
    made_up = pool.map(status, [token("new", f"unknown {n}", scope="read") for n in range(20)])
    assert (status(token("new", scope="read")), sql_status(token("new", scope="sql")), {*made_up}) == (200, 200, {401})
    assert provider.fetches <= 1 + (time.monotonic() - began) / 2
    assert (status(signed(OLD)), status(signed(NEW)), jwt.decode(tokens.mint(["read"], 60, {}), NEW, ["HS256"])["scope"]) == (200, 200, "read")  # fmt: skip

    secrets.write_text(NEW)
    provider.is_up = False
    assert (status(token("old", scope="read")), status(token("new", scope="read"))) == (503, 200)
    wait_for(lambda: time.sleep(0.2) or status(signed(OLD)), 401)
    secrets.write_text("")
    (tmp_path / "key.pem").write_text("")
    wait_for(problems, {"certificate", "identity_provider", "secrets"})
    wait_for(lambda: "goes on with the old certificate" in run.log, True)
    assert (status(signed(NEW)), http.get("/v1/status").status_code) == (200, 401)
    run.stop()
    assert OLD not in run.log and "timeout graceful shutdown exceeded" not in run.log and not idle.is_closed
