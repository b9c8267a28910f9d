"""Changes, verification and datasets where a TTL or a computed column stands between the rows and a rollup."""

import io
from datetime import UTC, datetime, timedelta

import pytest
from support import count, despite, wait_for, write_dataset, write_project

import rollhouse

NOW = datetime.now(UTC).replace(microsecond=0)


def ago(days):
    return NOW - timedelta(days=days)


def rollup(key, value="sum(n)", name="totals"):
    return f"; CREATE MATERIALIZED VIEW {name} ENGINE = SummingMergeTree ORDER BY k AS SELECT {key} AS k, {value} AS v FROM ev GROUP BY k"


def totals(house):
    return [v for (v,) in house.sql("SELECT sum(v) FROM totals GROUP BY k ORDER BY k")]


def statuses(house):
    return [each.status for each in house.verify().tables]


WEEK = "CREATE TABLE ev (at DateTime, n UInt64) ENGINE = MergeTree ORDER BY at TTL at + INTERVAL 7 DAY"


@pytest.mark.parametrize("key", ["toDate(at)", "toYYYYMMDD(at)", "toStartOfInterval(at, INTERVAL 200 DAY)"])
def test_a_changed_view_reaches_each_bucket_whose_rows_are_all_there(deploy, tmp_path, key):
    house = deploy(WEEK + rollup(key))
    house.insert("ev", [{"at": ago(500), "n": 3}, {"at": ago(1), "n": 1}])
    house.sql("OPTIMIZE TABLE ev FINAL")
    write_project(tmp_path, WEEK + rollup(key, "sum(n * 100)"))
    house.apply()
    assert (totals(house), house.verify().ok) == ([3, 100], True)


@pytest.mark.parametrize(
    ("before", "after", "can_carry"),
    [
        ("toYYYYMM(at)", "toYYYYMMDD(at)", False),
        ("toDate(at)", "toDate(at, 'Asia/Tokyo')", False),
        ("toMonday(at)", "toStartOfWeek(at)", False),
        ("toStartOfHour(at)", "toDate(at, 'Asia/Kolkata')", False),
        ("toStartOfHour(at)", "toDate(at, 'Asia/Tokyo')", True),
        ("toDate(at, 'America/Denver')", "toYYYYMM(at, 'America/Denver')", True),
    ],
)
def test_history_moves_only_to_buckets_that_hold_its_own(deploy, tmp_path, before, after, can_carry):
    house, times = deploy(WEEK + rollup(before)), [ago(n / 7) for n in range(1, 400)]
    house.insert("ev", [{"at": at, "n": 1} for at in times])
    house.sql("OPTIMIZE TABLE ev FINAL")
    write_project(tmp_path, WEEK + rollup(after))
    assert bool(house.plan().losses) != can_carry
    if can_carry:
        house.apply()
        every = f"SELECT toDateTime(arrayJoin({[int(at.timestamp()) for at in times]})) AS at"
        assert totals(house) == [
            v for (v,) in house.sql(f"SELECT count() FROM ({every}) GROUP BY {after} ORDER BY {after}")
        ]


STORED, NULL = (
    "MergeTree ORDER BY at",
    "Null; CREATE MATERIALIZED VIEW kept ENGINE = MergeTree ORDER BY at AS SELECT at, n FROM ev",
)


@pytest.mark.parametrize("engine", [STORED, NULL], ids=["stored", "null"])
@pytest.mark.parametrize(
    "columns",
    [
        "x UInt64 ALIAS n * <1|2>",
        "y UInt64 ALIAS n * <1|2>, x UInt64 ALIAS y",
        "y UInt64 ALIAS n * <1|2>, x UInt64 MATERIALIZED y",
        "y UInt64 MATERIALIZED n * <1|2>, x UInt64 MATERIALIZED y + 0",
        "x UInt64 <MATERIALIZED n|ALIAS n * 2>",
    ],
)
def test_a_rollup_follows_a_change_to_a_computed_column_that_it_reads(deploy, tmp_path, columns, engine):
    def schema(side):
        head, rest = columns.split("<")
        choices, tail = rest.split(">")
        return f"CREATE TABLE ev (at DateTime, n UInt64, {head}{choices.split('|')[side]}{tail}) ENGINE = {engine}{rollup('toDate(at)', 'sum(x)')}"

    house = deploy(schema(0))
    house.insert("ev", {"at": NOW, "n": 5})
    write_project(tmp_path, schema(1))
    house.apply(allow_drop="<MAT" in columns)
    house.pause("totals")
    house.insert("ev", {"at": NOW, "n": 1})
    house.resume("totals")
    assert (totals(house), statuses(house)[-1]) == ([12], "exact")


def test_a_new_type_keeps_the_values_of_a_materialized_column_that_cannot_be_computed_again(deploy, tmp_path):
    sql = "CREATE TABLE ev (n UInt8, e String EPHEMERAL, luck UInt32 MATERIALIZED rand(), size UInt8 MATERIALIZED length(e)) ENGINE = MergeTree ORDER BY n"
    house = deploy(sql)
    house.insert("ev", {"n": 1, "e": "abc"})
    before = house.sql("SELECT luck, size FROM ev").rows
    write_project(tmp_path, sql.replace("UInt32", "UInt64").replace("size UInt8", "size UInt16"))
    house.apply()
    assert (house.sql("SELECT luck, size FROM ev").rows, before[0][1]) == (before, 3)


def test_a_rollup_follows_a_change_to_a_default_that_its_view_relies_on(deploy, tmp_path):
    sql = """CREATE TABLE ev (n UInt64) ENGINE = MergeTree ORDER BY n;
        CREATE TABLE totals (n UInt64, k UInt64 DEFAULT n % 2, v UInt64) ENGINE = SummingMergeTree ORDER BY (k, n);
        CREATE MATERIALIZED VIEW fill TO totals AS SELECT n, count() AS v FROM ev GROUP BY n"""
    house = deploy(sql)
    house.insert("ev", [{"n": n} for n in range(6)])
    write_project(tmp_path, sql.replace("% 2", "% 3"))
    house.apply()
    assert (totals(house), statuses(house)) == ([2, 2, 2], ["exact"])


def test_a_union_is_followed_through_every_branch(deploy, tmp_path):
    def schema(second):
        return f"""CREATE TABLE ev (at DateTime, due DateTime, n UInt64) ENGINE = MergeTree ORDER BY at TTL at + INTERVAL 7 DAY;
            CREATE MATERIALIZED VIEW totals ENGINE = SummingMergeTree ORDER BY k AS SELECT k, sum(n) AS v
            FROM (SELECT toDate(at) AS k, n FROM ev UNION ALL SELECT {second} FROM ev) GROUP BY k"""

    house = deploy(schema("toDate(at), n"))
    house.insert("ev", {"at": ago(1), "due": ago(0), "n": 1})
    write_project(tmp_path, schema("toDate(due), n * 10"))
    house.apply()
    assert (totals(house), statuses(house)) == ([1, 10], ["exact"])
    # A row that has expired has added to a recent day, which no cutoff in `at` may claim to recompute.
    house.insert("ev", {"at": ago(30), "due": ago(0), "n": 2})
    house.sql("OPTIMIZE TABLE ev FINAL")
    write_project(tmp_path, schema("toDate(due), n * 100"))
    assert (totals(house), statuses(house), bool(house.plan().losses)) == ([2, 1, 30], ["not checkable"], True)


def test_a_result_without_a_column_is_ignored_until_the_column_is_added(deploy, tmp_path):
    raw = "CREATE TABLE ev (k UInt8, n UInt64) ENGINE = MergeTree ORDER BY k;"
    sql = f"""{raw} CREATE TABLE totals (k UInt8, v UInt64) ENGINE = SummingMergeTree ORDER BY k;
        CREATE MATERIALIZED VIEW fill TO totals AS SELECT k, count() AS events, sum(n) AS v FROM ev GROUP BY k"""
    write_dataset(tmp_path, "d", 'table = "ev"\nmeasures.v = "sum(n)"\nmeasures.events = "count()"')
    house = deploy(raw)
    house.insert("ev", {"k": 1, "n": 5})
    write_project(tmp_path, sql)
    house.apply()
    house.pause("fill")
    house.insert("ev", {"k": 1, "n": 2})
    house.resume("fill")
    assert (totals(house), statuses(house), house.plan().steps) == ([7], ["exact"], ())
    assert house.query("d").rows == [(7, 2)]
    write_project(tmp_path, sql.replace("v UInt64", "v UInt64, events UInt64"))
    house.apply()
    assert house.sql("SELECT sum(v), sum(events) FROM totals").rows == [(7, 2)]


@pytest.mark.parametrize(("age", "status"), [(1, "differing"), (30, "not checkable")])
def test_a_ttl_outside_the_key_explains_a_difference_only_once_a_row_is_due(deploy, age, status):
    house = deploy("""CREATE TABLE ev (at DateTime, n UInt64) ENGINE = MergeTree ORDER BY at;
        CREATE MATERIALIZED VIEW seen ENGINE = ReplacingMergeTree ORDER BY n TTL at + INTERVAL 7 DAY AS SELECT * FROM ev""")
    house.insert("ev", [{"at": ago(age), "n": 1}, {"at": ago(1), "n": 2}])
    house.sql("ALTER TABLE seen DELETE WHERE n = 1 SETTINGS mutations_sync = 1")
    assert statuses(house) == [status]


EPOCHS = [
    ("Int64", 1000, "toDateTime(t / 1000)"),
    ("UInt64", 10**9, "toDateTime(fromUnixTimestamp64Nano(toInt64(t)))"),
    ("Float64", 1, "toDateTime(t)"),
]


@pytest.mark.parametrize(("type", "unit", "time"), EPOCHS)
def test_a_ttl_on_an_epoch_number_is_followed(deploy, tmp_path, type, unit, time):
    raw = f"CREATE TABLE ev (t {type}, n UInt64) ENGINE = MergeTree ORDER BY t TTL {time} + INTERVAL 30 DAY"
    key = f"intDiv(t, {3600 * unit}) * {3600 * unit}"
    write_dataset(tmp_path, "d", f'table = "ev"\ntime = "{time}"\nmeasures.n = "sum(n)"')
    house = deploy(raw + rollup(key))
    house.insert("ev", [{"t": int(ago(age).timestamp()) * unit, "n": age} for age in (300, 2, 1)])
    house.sql("OPTIMIZE TABLE ev FINAL")
    assert (statuses(house), house.verify(repair=True).repaired) == (["exact"], ())
    assert house.query("d", from_=ago(400).date()).rows == [(303,)]
    with pytest.raises(rollhouse.UnanswerableError):
        house.query("d", grain="minute")
    house.sql("DELETE FROM ev WHERE n = 2")
    assert (house.verify(repair=True).repaired, totals(house), house.query("d").rows) == (
        ("totals",),
        [300, 1],
        [(301,)],
    )
    write_project(tmp_path, raw + rollup(key.replace("3600", "86400"), "sum(n * 10)"))
    house.apply()
    assert totals(house) == [300, 10]


@pytest.mark.parametrize(
    ("columns", "ttl", "lifting"),
    [
        ("day Date MATERIALIZED toDate(at)", "TTL day + 7", None),
        ("days UInt8 DEFAULT 7", "TTL at + toIntervalDay(days)", "file"),
        ("days UInt8", "TTL at + INTERVAL 7 DAY", "ALTER TABLE ev REMOVE TTL"),
        (
            "days UInt8",
            "",
            "ALTER TABLE ev MODIFY TTL at + toIntervalDay(7) SETTINGS mutations_sync = 1; ALTER TABLE ev REMOVE TTL",
        ),
        ("x UInt64 DEFAULT 0 TTL at + INTERVAL 7 DAY", "", "file"),
    ],
)
def test_repair_removes_nothing_that_a_ttl_may_have_taken(deploy, tmp_path, columns, ttl, lifting):
    sql = f"CREATE TABLE ev (at DateTime, n UInt64, {columns}) ENGINE = MergeTree ORDER BY at {ttl}"
    view = rollup("toStartOfHour(at)", "sum(x)" if "TTL" in columns else "sum(n)")
    house = deploy(sql + view)
    house.insert("ev", [{"at": ago(age), "n": age, "x": age} for age in (30, 1)])
    house.sql("OPTIMIZE TABLE ev FINAL")
    if lifting == "file":
        write_project(tmp_path, sql.split(" TTL")[0] + ("" if ttl else ") ENGINE = MergeTree ORDER BY at") + view)
        house.apply()
    elif lifting:
        house.sql(lifting)
    assert (house.verify(repair=True).repaired, totals(house)) == ((), [30, 1])
    assert statuses(house) == ["not checkable" if "toIntervalDay" in f"{ttl}{lifting}" else "exact"]


def test_a_ttl_hides_no_difference_that_it_cannot_have_made(deploy):
    halves = rollup("n % 2", "count()").replace("GROUP BY k", "GROUP BY k HAVING count() > 1")
    house = deploy(despite("having-per-insert", WEEK + halves + rollup("1", "count()", "whole")))
    house.insert("ev", {"at": NOW, "n": 1})
    house.sql("INSERT INTO ev VALUES (now(), 3)")
    assert statuses(house) == ["differing", "exact"]
    house.insert("ev", {"at": ago(30), "n": 2})
    house.sql("OPTIMIZE TABLE ev FINAL")
    assert statuses(house) == ["not checkable", "not checkable"]
    house.sql(
        "ALTER TABLE whole UPDATE v = 1 WHERE 1; OPTIMIZE TABLE whole FINAL; ALTER TABLE whole UPDATE v = 1 WHERE 1"
    )
    assert statuses(house) == ["not checkable", "differing"]


@pytest.mark.parametrize("rule", ["GROUP BY toStartOfDay(at) SET n = sum(n)", "WHERE n = 0"])
def test_a_dataset_leaves_out_no_rows_that_a_ttl_has_kept(deploy, tmp_path, rule):
    write_dataset(tmp_path, "d", 'table = "ev"\ntime = "at"\nmeasures.n = "sum(n)"')
    house = deploy(f"{WEEK.replace('BY at', 'BY toStartOfDay(at)')} {rule}")
    house.insert("ev", {"at": ago(1), "n": 1})
    assert house.query("d").rows == [(1,)]
    house.insert("ev", {"at": ago(30), "n": 30})
    house.sql("OPTIMIZE TABLE ev FINAL")
    if "GROUP" in rule:
        assert (house.query("d").rows, [n for _, n in house.query("d", grain="day")]) == ([(31,)], [30, 1])
    with pytest.raises(rollhouse.UnanswerableError):
        house.query("d", grain="hour" if "GROUP" in rule else None)
    assert house.query("d", from_=ago(3)).rows == [(1,)]


def test_history_that_is_carried_in_a_chain_does_not_pass_for_the_new_measure(deploy, tmp_path):
    hours = rollup("toStartOfHour(at)", name="hours").replace("ORDER BY k", "ORDER BY k TTL k + INTERVAL 20 DAY")
    days = "; CREATE MATERIALIZED VIEW days ENGINE = SummingMergeTree ORDER BY d AS SELECT toDate(k) AS d, sum(v) AS v FROM hours GROUP BY d"
    write_dataset(tmp_path, "d", 'table = "ev"\ntime = "at"\nmeasures.n = "sum(n * 100)"')
    house = deploy(WEEK + hours + days)
    house.insert("ev", [{"at": ago(age), "n": 1} for age in (40, 10, 1)])
    house.sql("OPTIMIZE TABLE ev FINAL; OPTIMIZE TABLE hours FINAL")
    write_project(tmp_path, WEEK + hours.replace("sum(n)", "sum(n * 100)") + days)
    house.apply()
    assert house.query("d", from_=ago(3).date()).rows == [(100,)]
    with pytest.raises(rollhouse.UnanswerableError):
        house.query("d", from_=ago(50).date())


@pytest.mark.parametrize("engine", [STORED, NULL], ids=["stored", "null"])
def test_days_follow_a_change_to_the_zone_of_their_time(deploy, tmp_path, engine):
    sql = f"CREATE TABLE ev (at DateTime, n UInt64) ENGINE = {engine}{rollup('toDate(at)')}"
    house = deploy(sql)
    house.insert("ev", [{"at": f"2026-03-01T{hour}:00:00Z", "n": 1} for hour in (10, 20)])
    write_project(tmp_path, sql.replace("DateTime", "DateTime('Asia/Tokyo')"))
    house.apply()
    assert (totals(house), statuses(house)[-1]) == ([1, 1], "exact")


def test_a_wider_type_brings_back_the_digits_that_a_copy_had_cut(deploy, tmp_path):
    sql = """CREATE TABLE ev (x Decimal(9, 3)) ENGINE = MergeTree ORDER BY x; CREATE TABLE copy (x Decimal(9, 1)) ENGINE = MergeTree ORDER BY tuple();
        CREATE MATERIALIZED VIEW fill TO copy AS SELECT x FROM ev"""
    house = deploy(sql)
    house.insert("ev", {"x": "1.255"})
    write_project(tmp_path, sql.replace("9, 1", "9, 3"))
    house.apply()
    assert (house.sql("SELECT toString(x) FROM copy").rows, statuses(house)) == ([("1.255",)], ["exact"])


def test_a_bucket_that_begins_before_the_oldest_row_is_not_taken_for_history(deploy, tmp_path):
    weeks = WEEK.split(" TTL")[0] + rollup("toMonday(at)", name="weeks")
    months = "; CREATE MATERIALIZED VIEW totals ENGINE = SummingMergeTree ORDER BY k AS SELECT toStartOfMonth(weeks.k) AS k, sum(v) AS v FROM weeks GROUP BY k"
    house = deploy(weeks + months)
    house.insert("ev", {"at": "2025-01-01", "n": 1})
    write_project(tmp_path, weeks.replace("toMonday", "toDate") + months)
    house.apply()
    assert house.sql("SELECT toString(k), v FROM totals").rows == [("2025-01-01", 1)]


def test_lifting_a_rollups_own_ttl_does_not_make_it_differ(deploy, tmp_path):
    sql = WEEK.split(" TTL")[0] + rollup("toDate(at)")
    house = deploy(sql.replace("ORDER BY k", "ORDER BY k TTL k + 3"))
    house.insert("ev", [{"at": ago(age), "n": 1} for age in (10, 0)])
    house.sql("OPTIMIZE TABLE totals FINAL")
    write_project(tmp_path, sql)
    house.apply()
    assert [(each.status, each.keys) for each in house.verify().tables] == [("exact", 1)]


@pytest.mark.parametrize("route", ["sql", "unseen"])
def test_rows_that_came_uncounted_and_expired_do_not_make_a_table_look_whole(deploy, route):
    house = deploy(
        f"{WEEK} SETTINGS old_parts_lifetime = 0, cleanup_delay_period = 1, max_cleanup_delay_period = 1, cleanup_delay_period_random_add = 0{rollup('toDate(at)')}"
    )
    house.insert("ev", {"at": NOW, "n": 1})
    owner, old = house._access.owner, "INSERT INTO ev VALUES (now() - INTERVAL 30 DAY, 30)"
    if route == "unseen":  # As in a warehouse of the first release.
        owner.target.journal.commit([("row surplus", "default.ev", None)])
    (house.sql if route == "sql" else owner.target.engine.execute)(old)
    house.sql("OPTIMIZE TABLE ev FINAL")
    wait_for(lambda: count(house, "system.parts WHERE table = 'ev' AND delete_ttl_info_min BETWEEN 1 AND now()"), 0)
    assert (statuses(house), house.verify(repair=True).repaired, totals(house)) == (["exact"], (), [30, 1])


def test_a_file_that_is_loaded_again_does_not_pass_off_doubled_history(deploy, tmp_path):
    write_dataset(tmp_path, "d", 'table = "ev"\ntime = "at"\nmeasures.n = "sum(n)"')
    house, data = deploy(WEEK + rollup("toDate(at)")), f"at,n\n{ago(30)},5\n{ago(1)},1".encode()
    for statement in ("OPTIMIZE TABLE ev FINAL; TRUNCATE ev", "OPTIMIZE TABLE ev FINAL"):
        assert house.load("ev", io.BytesIO(data)).stored == 2
        house.sql(statement)
    house.verify(repair=True)
    assert house.query("d", from_=ago(3).date()).rows == [(1,)]
    with pytest.raises(rollhouse.UnanswerableError):
        house.query("d")


def test_the_newest_of_nullable_values_is_verified(deploy):
    house = deploy("""CREATE TABLE ev (v Nullable(Float64), id UInt32) ENGINE = MergeTree ORDER BY id;
        CREATE MATERIALIZED VIEW last ENGINE = AggregatingMergeTree ORDER BY tuple() AS SELECT argMaxState(v, id) AS v FROM ev""")
    house.insert("ev", {"id": 1})
    assert statuses(house) == ["exact"]


@pytest.mark.parametrize("can_catch_up", [True, False])
def test_a_change_loses_no_event_that_waited_for_a_paused_view(deploy, tmp_path, can_catch_up):
    write_dataset(tmp_path, "d", 'table = "ev"\ntime = "at"\nmeasures.n = "sum(n)"')
    view = rollup("toDate(at)").replace(
        "FROM ev", "FROM ev WHERE NOT throwIf(n = 13)" if not can_catch_up else "FROM ev"
    )
    house = deploy(WEEK + view)
    house.insert("ev", [{"at": ago(age), "n": 1} for age in (30, 1)])
    house.pause("totals")
    house.insert("ev", [{"at": ago(age), "n": 13} for age in (30, 1)])
    house.sql("OPTIMIZE TABLE ev FINAL")
    write_project(tmp_path, WEEK.replace("n UInt64", "n UInt64, more UInt8") + rollup("toDate(at)"))
    house.apply()
    gaps = [gap for table in house.status().tables for gap in table.gaps]
    assert (totals(house), len(gaps), house.status().ok) == (
        ([14, 14], 0, True) if can_catch_up else ([1, 14], 1, True)
    )
