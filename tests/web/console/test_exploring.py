"""What an analyst sees and does in the console."""

import csv
import re
import shutil
import subprocess
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import pytest
from looking import button, card, go_to, is_wider_than_the_window, rows
from playwright.sync_api import expect
from support import write_dataset

pytestmark = pytest.mark.embedded

SQL = """CREATE TABLE sales (at DateTime, shop String, amount Decimal(12, 2)) ENGINE = MergeTree ORDER BY at {};
CREATE MATERIALIZED VIEW daily ENGINE = AggregatingMergeTree ORDER BY (day, shop) {} AS
SELECT toDate(at) AS day, shop, countState() AS n, sumState(amount) AS total FROM sales GROUP BY day, shop"""
DATASET = """table = "sales"
time = "at"
dimensions.shop = "shop"
measures = { orders = "count()", revenue = "sum(amount)", mean = "sum(amount) / count()" }"""
NOON = datetime.now(UTC).replace(hour=12, minute=0, second=0, microsecond=0)


def sale(days_ago, shop, amount):
    return {"at": NOON - timedelta(days_ago), "shop": shop, "amount": Decimal(amount)}


def day(days_ago):
    return f"{NOON - timedelta(days_ago):%Y-%m-%d}"


def drawn(page, measure):
    """The values of each line or set of bars."""
    expect(card(page, measure).locator(".chart .main-svg").first).to_be_visible()
    return card(page, measure).locator(".chart").evaluate("e => e.data.map(each => each.orientation ? each.x : each.y)")


def settled(page):
    page.wait_for_timeout(150)
    expect(page.get_by_role("main")).to_have_attribute("aria-busy", "false")
    page.wait_for_timeout(150)


def test_groups_are_ranked_filtered_sorted_paged_and_downloaded(serve, page, tmp_path):
    write_dataset(tmp_path, "sales", DATASET)
    run, house = serve(SQL.format("", ""))
    # By its summed daily means, a shop that sells every day would rank first. `late` has the largest mean.
    sales = [sale(ago, f"shop {n:02}", 10 + n) for ago in range(3, 15) for n in range(11)] + [
        sale(1, "late", "27754.67")
    ]
    house.insert("sales", sales)
    page.goto(f"{run.http.base_url}/#/datasets/sales?measure=mean&dimension=shop")
    legend = page.get_by_role("group", name="Lines to show").get_by_role("button")
    top = ["late", *(f"shop {n:02}" for n in range(10, 3, -1))]
    expect(legend).to_have_text([*top, "Other"])
    lines = drawn(page, "mean")
    assert (lines[0], lines[-1]) == ([None] * 13 + [27754.67], [11.5] * 12 + [None] * 2)
    card(page, "mean").locator(".scatterlayer .point").first.hover(force=True)
    expect(page.locator(".hovertext")).to_have_text(f"late{day(1)}mean: 27,754.67")
    expect(card(page, "mean").locator(".ytick text").last).to_have_text(re.compile(r"^\d\d,000$"))

    button(page, "shop 10").press("Enter")
    house.insert("sales", [new := sale(2, "new", 5000)])
    expect(legend.nth(1)).to_have_text("new")
    expect(button(page, "shop 10")).to_have_attribute("aria-pressed", "false")
    expect(button(page, "shop 10")).to_be_focused()
    expect(card(page, "mean").locator(".scatterlayer .trace")).to_have_count(8)

    expect(rows(page, "Rows")).to_have_count(100)
    button(page, "Next").click()
    expect(rows(page, "Rows")).to_have_count(34)
    button(page, "mean").click()
    expect(rows(page, "Rows").first).to_have_text(f"{day(1)}late27,754.67")
    with page.expect_download() as download:
        button(page, "Download CSV").click()
    saved = list(csv.DictReader(Path(download.value.path()).read_text().splitlines()))
    assert [Decimal(each["mean"]) for each in saved] == sorted((each["amount"] for each in [*sales, new]), reverse=True)

    page.get_by_label("revenue", exact=True).press("Space")
    page.get_by_label("mean", exact=True).and_(page.get_by_role("checkbox")).press("Space")
    page.get_by_label("Grain").select_option("")
    page.get_by_label("Groups").select_option("3")
    totals = defaultdict(Decimal)
    for each in [*sales, new]:
        totals[each["shop"] if each["shop"] in ("late", "new", "shop 10") else "Other"] += each["amount"]
    ranked = [f"{shop}{totals[shop]:,.2f}" for shop in ("late", "new", "shop 10", "Other")]
    expect(rows(page, "Rows")).to_have_text(ranked)
    page.get_by_label("Value").press_sequentially("p 1")
    expect(page.locator("datalist option")).to_have_count(1)
    page.get_by_label("Value").fill(page.locator("datalist option").get_attribute("value"))
    page.keyboard.press("Enter")
    expect(rows(page, "Rows")).to_have_text(["shop 10240.00"])
    page.get_by_label("Value").fill("new")
    page.keyboard.press("Enter")
    expect(rows(page, "Rows")).to_have_text(ranked[1:3])
    page.reload()
    expect(rows(page, "Rows")).to_have_text(ranked[1:3])
    if shutil.which("curl"):
        command = card(page, "Request").locator("pre").inner_text()
        assert '"240.00"' in subprocess.check_output(f"{command} --noproxy '*' -s", shell=True, text=True)
    page.go_back()
    expect(rows(page, "Rows")).to_have_text(["shop 10240.00"])
    page.go_back()
    page.go_back()
    expect(page.get_by_label("Groups")).to_have_value("")
    page.set_viewport_size({"width": 360, "height": 700})
    expect(rows(page, "Rows")).to_have_count(13)
    assert not is_wider_than_the_window(page)


def test_ranges_that_are_empty_expired_compared_or_in_another_zone(serve, page, tmp_path):
    write_dataset(tmp_path, "sales", DATASET)
    run, house = serve(SQL.format("TTL at + INTERVAL 7 DAY", "TTL day + INTERVAL 100 DAY"))
    house.insert("sales", [sale(20, "a", 1), sale(20, "a", 2), sale(2, "a", 4), sale(40, "a", 8)])
    page.goto(f"{run.http.base_url}/#/datasets")
    expect(page.get_by_text("Any earlier events have expired")).to_be_visible()

    def choose(label, text):
        page.get_by_label(label, exact=True).select_option(label=text)
        settled(page)

    choose("Range", "Last 30 days")
    expect(rows(page, "Rows")).to_have_text([f"{day(20)}2", f"{day(2)}1"])
    assert drawn(page, "orders") == [[{20: 2, 2: 1}.get(ago, 0) for ago in range(29, -1, -1)]]
    choose("Compare with", "The previous period")
    expect(rows(page, "Rows")).to_have_text([f"{day(20)}20", f"{day(10)}01", f"{day(2)}10"])
    assert drawn(page, "orders")[1] == [int(ago == 10) for ago in range(29, -1, -1)]
    choose("Compare with", "Nothing")
    choose("Grain", "Hour")
    expect(page.get_by_role("alert")).to_contain_text("for they have expired")
    choose("Range", "Last hour")
    expect(page.get_by_text("There are no events in this range.")).to_be_visible()
    expect(page.locator(".chart")).to_have_count(0)

    choose("Range", "Between dates")
    page.get_by_label("From").fill(day(2))
    page.get_by_label("Before").fill(day(1))
    for zone, hour in (("Asia/Kolkata", "17:00"), ("UTC", "12:00")):
        choose("Time zone", zone)
        expect(rows(page, "Rows")).to_have_text([f"{day(2)} {hour}1"])
    choose("Grain", "Day")
    expect(card(page, "orders").locator(".xtick text")).to_have_text([day(2)])

    held = []
    page.route("**/query", lambda route: held.append(route))
    page.get_by_label("Grain").select_option("month")
    expect(page.get_by_text("Loading…")).to_be_visible()
    page.unroute_all(behavior="ignoreErrors")

    write_dataset(tmp_path, "sales", DATASET.replace('= "shop"', '= "shopp"'))
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"datasets/sales\.toml:3 .*shopp"))

    write_dataset(tmp_path, "sales", DATASET)
    go_to(page, "SQL")
    for query, words in [
        (f"SELECT shop, sum(amount) FROM sales WHERE at >= '{day(3)}' GROUP BY shop", "Answered from daily"),
        (f"SELECT shop, max(amount) FROM sales WHERE at >= '{day(3)}' GROUP BY shop", "Run as written"),
    ]:
        page.get_by_role("textbox", name="Query").fill(query)
        page.keyboard.press("Control+Enter")
        expect(page.get_by_text(words)).to_be_visible()
        expect(rows(page, "Rows")).to_have_text(["a4.00"])
    page.get_by_role("textbox", name="Query").fill("DROP TABLE sales")
    button(page, "Run").click()
    expect(page.get_by_role("alert")).to_contain_text("only reads")
    page.go_back()
    expect(page.get_by_role("textbox", name="Query")).to_have_value(query)
