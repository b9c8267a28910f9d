"""The console, in headless Chromium."""

import shutil
import subprocess
import time

import jwt
import pytest
from playwright.sync_api import expect, sync_playwright
from support import add_up, bets_schema, make_bets, write_dataset

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="the console's tests need Chromium on the PATH"),
    pytest.mark.embedded,
]

SECRET = "a secret that is long enough for HS256"
MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    """Fails on a script error, or a request to anywhere else."""
    with sync_playwright() as playwright:
        page, complaints = playwright.chromium.launch(executable_path=CHROMIUM).new_page(), []
        page.on("pageerror", lambda error: complaints.append(str(error)))
        page.on(
            "request", lambda request: request.url.startswith("http://127.0.0.1:") or complaints.append(request.url)
        )
        yield page
        assert complaints == []


def rows(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title)).locator("tbody tr")


def test_each_page_shows_the_live_warehouse(serve, page, tmp_path):
    write_dataset(
        tmp_path,
        "bets",
        'table = "archive"\ntime = "at"\ndimensions.sport = "sport"\nmeasures = { bets = "count()", stakes = "sum(amount)" }',
    )
    run, house = serve(bets_schema())
    page.goto(f"{run.http.base_url}/#/datasets")
    expect(page.get_by_text("No events match.")).to_be_visible()
    page.get_by_role("link", name="Pipeline").press("Enter")
    expect(page.get_by_text("All is well.")).to_be_visible()
    expect(page.locator(".node strong")).to_have_text(["archive", "bets", "daily", "hourly"])

    bets = make_bets(200)
    house.insert("bets", [*bets, {**bets[0], "sport": MARKUP}])
    house.verify()
    expect(page.locator(".node", has_text="archive")).to_contain_text("200 rows")
    expect(page.locator(".node", has_text="daily")).to_contain_text("exact")
    expect(page.get_by_text("bets has dead letters (1)")).to_be_visible()
    page.locator(".node", has_text="archive").press("Enter")
    expect(rows(page, "Sample rows")).to_have_count(20)
    expect(page.locator("pre")).to_contain_text("PARTITION BY toYYYYMM(at)")
    page.get_by_role("link", name="Dead letters").click()
    expect(rows(page, "By reason")).to_contain_text(MARKUP)

    page.get_by_role("link", name="Datasets").click()
    page.get_by_label("stakes", exact=True).press("Space")
    page.get_by_label("sport").press("Space")
    page.get_by_label("Grain").select_option("")
    page.reload()
    expected = add_up(bets, lambda bet: bet["sport"])
    expect(rows(page, "Rows")).to_have_text([f"{sport}{n}{total:.2f}" for sport, n, total in expected])
    expect(page.locator(".chart .bars .point")).to_have_count(8)
    expect(rows(page, "Which tables answered").filter(has_text="answered all")).to_have_count(1)
    if shutil.which("curl"):
        copied = subprocess.check_output(page.locator("pre").inner_text() + " --noproxy '*' -s", shell=True, text=True)
        assert f"{expected[0][2]:.2f}" in copied

    (tmp_path / "rollhouse.toml").write_text('sources.bets.max_silence = "1s"')
    page.get_by_role("link", name="Pipeline").click()
    expect(page.get_by_text("bets has had no event for")).to_be_visible()
    expect(page.locator(".node", has_text="bets")).to_contain_text("silent")

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.get_by_role("button", name="Light or dark").click()
    expect(page.locator("body")).not_to_have_css("background-color", light)
    run.stop()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")


def test_a_token_is_asked_for_and_limits_what_is_shown(serve, page, tmp_path):
    dimensions = 'dimensions = { note = "note", card = { sql = "card", mask = { keep_last = 2 } } }'
    write_dataset(tmp_path, "pay", f'table = "pay"\nscope.tenant = "shop"\nmeasures.n = "count()"\n{dimensions}')
    run, house = serve(
        "CREATE TABLE pay (shop String, card String, note String) ENGINE = MergeTree ORDER BY shop",
        env={"ROLLHOUSE_JWT_SECRET": SECRET},
    )
    house.insert(
        "pay", [{"shop": "a", "card": "411122", "note": MARKUP}, {"shop": "b", "card": "550033", "note": "theirs"}]
    )

    def sign_in(token):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")

    page.goto(f"{run.http.base_url}/#/datasets/pay?measure=n&dimension=note&dimension=card")
    sign_in("not.a.token")
    expect(page.get_by_role("alert")).to_contain_text("not valid")
    sign_in(jwt.encode({"scope": "read", "tenant": "a", "exp": time.time() + 600}, SECRET))
    expect(rows(page, "Rows")).to_have_text([f"{MARKUP}****221"])
    expect(page.locator(".chart .xtick")).to_have_text([f"{MARKUP}, ****22"])
    page.goto(f"{run.http.base_url}/#/tables/pay")
    expect(page.get_by_role("alert")).to_contain_text("limited to some rows")
    page.get_by_role("button", name="Forget token").click()
    sign_in(jwt.encode({"scope": "admin", "exp": time.time() + 600}, SECRET))
    expect(rows(page, "Sample rows")).to_have_text([f"a****{MARKUP}", "b****theirs"])
