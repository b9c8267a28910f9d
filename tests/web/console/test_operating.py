"""What an operator sees and does in the console."""

import re
import signal
import time
from datetime import UTC, datetime
from pathlib import Path

import jwt
import pytest
from looking import MARKUP, button, card, confirm, go_to, is_wider_than_the_window, rows
from playwright.sync_api import expect
from support import add_up, bets_schema, count, kafka_engine, make_bets, write_dataset, write_project

pytestmark = pytest.mark.embedded

SECRET = "a secret that is long enough for HS256"
LONG = "bets_of_the_customers_who_came_through_a_partner_by_sport"


def node(page, name):
    return page.locator(".node", has=page.get_by_text(name, exact=True))


def test_the_pipeline_is_shown_as_it_is(serve, page, broker):
    broker.create_topic("events", 1)
    long = f"CREATE MATERIALIZED VIEW {LONG} ENGINE = SummingMergeTree ORDER BY sport AS SELECT sport, count() AS n FROM bets GROUP BY sport"
    run, house = serve(bets_schema(kafka_engine()) + long, 'verify_every = "1s"\nverify_window = "1d"', broker=broker)
    bets = make_bets(200, start=datetime(2020, 1, 25, tzinfo=UTC)) + make_bets(1, 200, datetime.now(UTC), days=0.0001)
    house.insert("bets", bets[:100])
    house.insert("bets", bets[100:])
    page.goto(str(run.http.base_url))
    expect(page.get_by_text("All is well.")).to_be_visible()
    daily = rows(page, "Tables").filter(has=page.get_by_role("link", name="daily"))
    expect(daily).to_contain_text("exact in part1 key against hourly")
    expect(daily).to_contain_text("only keys that reach past")
    (run.project / "rollhouse.toml").write_text('sources.bets.max_silence = "1h"')
    house.status()
    button(page, "Verify all").click()
    expect(page.get_by_text(f"Verified. archive: not checkable; {LONG}, daily, hourly: no difference")).to_be_visible()
    days = add_up(bets, lambda bet: bet["at"][:10])
    expect(daily).to_contain_text(f"exactall {len(days)} keys against hourly")
    expect(rows(page, "Sources")).to_contain_text("events from Kafka")

    name, box = node(page, LONG).locator("strong"), node(page, LONG).bounding_box()
    assert name.evaluate("e => e.scrollWidth <= e.clientWidth && e.clientWidth < e.parentElement.clientWidth")
    button(page, "Zoom out").click()
    page.wait_for_url("**zoom=*")
    expect(page.get_by_role("list", name="Legend")).to_contain_text("paused view")
    page.wait_for_timeout(200)
    assert node(page, LONG).bounding_box()["width"] < box["width"]

    button(page, "Pause hourly_odd").click()
    confirm(page, "Pause")
    for below in ("hourly", "daily"):
        expect(node(page, below)).to_contain_text("behind")
    expect(daily).to_contain_text("hourly_odd is paused")
    expect(node(page, "archive")).not_to_contain_text("behind")
    button(page, "Resume hourly_odd").press("Enter")
    expect(node(page, "daily")).not_to_contain_text("behind")

    node(page, "daily").press("Enter")
    expect(rows(page, "Sample rows")).to_have_text(
        [f"{day}{n}{total.normalize():f}" for day, n, total in reversed(days)]
    )
    house.insert("bets", [bets[-1] | {"id": 201}])
    expect(rows(page, "Sample rows").first).to_have_text(f"{days[-1][0]}2{(2 * days[-1][2]).normalize():f}")
    page.go_back()
    house.sql("DELETE FROM archive WHERE id < 50")
    expect(node(page, "archive")).to_contain_text("152 rows")
    node(page, "bets").click()
    expect(card(page, "SQL")).to_contain_text("ENGINE = Kafka")
    expect(rows(page, "Columns")).to_have_count(4)

    go_to(page, "Activity")
    expect(card(page, "Events a second").locator(".scatterlayer .point").first).to_be_visible()
    page.set_viewport_size({"width": 360, "height": 700})
    expect(card(page, "Lag in events").locator(".scatterlayer .point").first).to_be_visible()
    assert not is_wider_than_the_window(page)
    go_to(page, "Pipeline")
    expect(card(page, "Alerts")).to_contain_text("Nobody is told")
    assert not is_wider_than_the_window(page)


def test_a_refresh_costs_nothing_and_lost_contact_is_said(serve, page, tmp_path):
    run, house = serve(bets_schema())
    house.insert("bets", make_bets(1))
    page.goto(str(run.http.base_url))
    source = rows(page, "Sources")
    expect(source.locator("td").nth(3)).to_have_text(re.compile(r"^0\.\d+$"))

    source.evaluate("e => getSelection().setBaseAndExtent(e.cells[5].firstChild, 0, e.cells[5].firstChild, 3)")
    button(page, "Verify all").focus()
    before = source.locator("td").nth(5).inner_text()
    expect(source.locator("td").nth(5)).not_to_have_text(before)
    assert len(page.evaluate("getSelection().toString()")) == 3
    expect(button(page, "Verify all")).to_be_focused()

    # The list of problems would move the link from under the pointer.
    node(page, "daily").hover()
    held = []
    page.route("**/v1/status", lambda route: held.append(route), times=1)
    house.insert("bets", [{"sport": 300}])
    while not held or run.http.get("/v1/status").json()["ok"]:
        page.wait_for_timeout(50)
    page.mouse.down()
    with page.expect_response("**/v1/status"):
        held[0].continue_()
    page.wait_for_timeout(100)
    page.mouse.up()
    expect(page.get_by_role("heading", name="daily")).to_be_visible()
    house.purge_dead_letters()
    page.go_back()

    expect(page.get_by_text("All is well.")).to_be_visible()
    run.process.send_signal(signal.SIGSTOP)
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"Contact with Rollhouse is lost.* from \d+ s ago"))
    expect(page.get_by_text("All is well.")).to_be_hidden()
    run.process.send_signal(signal.SIGCONT)
    expect(page.get_by_text("All is well.")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)

    (tmp_path / "rollhouse.toml").write_text('sources.bets.max_silence = "1s"')
    expect(node(page, "bets")).to_contain_text("silent")
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    button(page, "Light or dark").click()
    expect(page.locator("body")).not_to_have_css("background-color", light)
    run.stop()
    expect(page.get_by_role("alert")).to_contain_text("Contact with Rollhouse is lost")


def test_dead_letters_are_searched_opened_retried_and_purged(serve, page, tmp_path):
    sql = "CREATE TABLE t (n UInt8, note String) ENGINE = MergeTree ORDER BY n"
    run, house = serve(sql)
    house.insert("t", [{"n": 300 + n, "note": f"order {n}"} for n in range(60)] + [{"n": MARKUP}])
    run.post("t", broken := b'{"n": 1, "note": "\x01\x7f needle')
    page.goto(f"{run.http.base_url}/#/dead-letters")
    expect(rows(page, "Events")).to_have_count(50)
    expect(rows(page, "Events").nth(1)).to_contain_text("<b>bold</b>")
    button(page, "Next").click()
    expect(rows(page, "Events")).to_have_count(12)

    page.get_by_role("searchbox").fill("NEEDLE")
    page.keyboard.press("Enter")
    expect(rows(page, "Events")).to_have_count(1)
    rows(page, "Events").get_by_role("link").click()
    expect(card(page, "In hexadecimal")).to_contain_text("01 7f 20")
    with page.expect_download() as download:
        button(page, "Download").click()
    assert Path(download.value.path()).read_bytes() == broken
    button(page, "Purge").click()
    page.keyboard.press("Enter")  # The focus is on Cancel.
    expect(page.get_by_role("dialog")).to_be_hidden()
    button(page, "Purge").click()
    confirm(page, "Purge")
    expect(page.get_by_text("Deleted 1 dead letter.")).to_be_visible()

    write_project(tmp_path, sql.replace("UInt8", "UInt16"))
    house.apply(allow_drop=True)
    button(page, "Retry 61").click()
    confirm(page, "Retry")
    expect(page.get_by_text("Retried: 60 stored, 1 failed again.")).to_be_visible()
    assert count(house, "t") == 60
    expect(rows(page, "Events")).to_have_count(1)
    button(page, "Purge").click()
    house.insert("t", [{"n": "came during the question"}])
    confirm(page, "Purge")
    expect(rows(page, "Events")).to_contain_text(["came during the question"])
    house.purge_dead_letters()
    expect(page.get_by_text("No dead letters are kept now.")).to_be_visible()


def test_a_token_is_asked_for_and_limits_what_is_shown(serve, page, tmp_path):
    dimensions = 'dimensions = { note = "note", card = { sql = "card", mask = { keep_last = 2 } } }'
    write_dataset(tmp_path, "pay", f'table = "pay"\nscope.tenant = "shop"\nmeasures.n = "count()"\n{dimensions}')
    sql = "CREATE TABLE pay (shop String, card String, note String) ENGINE = MergeTree ORDER BY shop"
    run, house = serve(sql, env={"ROLLHOUSE_JWT_SECRET": SECRET})
    house.insert(
        "pay", [{"shop": "a", "card": "411122", "note": MARKUP}, {"shop": "b", "card": "550033", "note": "theirs"}]
    )

    def token(scope, secret=SECRET, seconds=600, **claims):
        return jwt.encode({"scope": scope, "exp": time.time() + seconds, **claims}, secret)

    def sign_in(text):
        page.get_by_label("Token", exact=True).fill(text)
        page.keyboard.press("Enter")

    page.goto(str(run.http.base_url))
    for text, reason in [
        ("žeton", "not a whole token"),
        ("not.a.token", "it is cut short, or not a token"),
        (token("admin", seconds=-1), "it has expired"),
        (token("admin", SECRET * 2), "signed with another secret"),
    ]:
        sign_in(text)
        expect(page.get_by_role("alert")).to_contain_text(reason)
    sign_in(f" Bearer {token('read', tenant='a')}")
    page.get_by_label("note").check()
    page.get_by_role("checkbox", name="card").check()
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(["Datasets"])
    expect(rows(page, "Rows")).to_have_text([f"{MARKUP}****221"])
    expect(page.locator(".chart .ytick text")).to_contain_text([MARKUP])

    page.get_by_label("Value").focus()
    expect(page.locator("datalist option")).to_have_count(1)

    button(page, "Sign out").click()
    expect(page.get_by_label("Token", exact=True)).to_be_focused()
    sign_in(token("read", tenant="b"))
    expect(rows(page, "Rows")).to_have_text(["theirs****331"])
    expect(page.locator("datalist option")).to_have_count(0)
    button(page, "Sign out").click()
    sign_in(token("read"))
    go_to(page, "Pipeline")
    expect(rows(page, "Tables")).to_have_count(1)
    expect(page.get_by_role("button", name=re.compile("Verify|Pause"))).to_have_count(0)
    button(page, "Sign out").click()
    sign_in(token("admin"))
    node(page, "pay").click()
    expect(rows(page, "Sample rows")).to_have_text([f"a****{MARKUP}", "b****theirs"])
