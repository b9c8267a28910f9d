"""Several projects on one server, and the settings that a target overrides."""

import time
from contextlib import closing

import pytest
from confluent_kafka import Consumer
from support import (
    assert_bets_exact,
    bets_schema,
    count,
    kafka_engine,
    lines,
    make_bets,
    produce,
    wait_for,
    write_project,
)

import rollhouse
from rollhouse.ingest.sources.request_log import log_path
from rollhouse.project.kafka_tables import Subscription, overridden
from rollhouse.project.overrides import settings_for
from rollhouse.project.settings import choose_target
from rollhouse.runtime.scratch import scratch_owner
from rollhouse.sql.quoting import Name

SUMS = """CREATE TABLE events (k UInt8, n UInt8) ENGINE = MergeTree ORDER BY k;
    CREATE MATERIALIZED VIEW sums ENGINE = SummingMergeTree ORDER BY k AS SELECT k, sum(n * {}) AS s FROM events GROUP BY k;"""


@pytest.mark.slow
def test_staging_and_production_share_a_server_and_a_topic(front, broker, tmp_path, start):
    broker.create_topic("events", 2)
    produce(broker, "events", [*lines(bets := make_bets(200)), b"broken"])
    toml = f"""
        [targets.prod]
        url = "{front.url}"
        brokers = "{broker.address}"
        [targets.staging]
        url = "{front.url}"
        database = "staging"
        brokers = ["{broker.address}"]
        """
    write_project(tmp_path, bets_schema(kafka_engine()), toml)
    with rollhouse.open(tmp_path, target="staging") as staging:
        with pytest.raises(rollhouse.SettingsError, match="prod and staging read its topic in one consumer group"):
            staging.apply()
        (tmp_path / "rollhouse.toml").write_text(toml + 'group_suffix = "-staging"')
        staging.apply()
    with rollhouse.open(tmp_path, target="prod") as prod:
        prod.apply()
    runs = [start(options=["--target", name], wait=False) for name in ("prod", "staging")]
    wait_for(
        lambda: front.sql("SELECT (SELECT count() FROM archive), (SELECT count() FROM staging.archive)"), "200\t200\n"
    )
    for name, view in [("prod", "rollhouse_dead_letters"), ("staging", "rollhouse_dead_letters_staging")]:
        wait_for(lambda view=view: front.sql(f"SELECT count() FROM {view}"), "1\n")
        with rollhouse.open(tmp_path, target=name) as house:
            assert_bets_exact(house, bets)
    assert all(each.alive for each in runs)
    assert len({log_path(tmp_path, choose_target(tmp_path, name)) for name in ("prod", "staging")}) == 2


@pytest.mark.slow
def test_messages_that_another_reader_of_the_group_takes_are_lag(front, broker, serve):
    broker.create_topic("events", 2)
    config = {"bootstrap.servers": broker.address, "group.id": "readers", "auto.offset.reset": "earliest"}
    with closing(Consumer(config | {"session.timeout.ms": 6000, "partition.assignment.strategy": "range"})) as other:
        other.subscribe(["events"])
        wait_for(lambda: other.poll(0.1) or len(other.assignment()), 2)
        run, house = serve(bets_schema(kafka_engine()), f"[sources.bets]\nbrokers = '{broker.address}'")
        wait_for(lambda: other.poll(0.1) or (len(other.assignment()), "reading the partitions" in run.log), (1, True))
        theirs, bets = other.assignment()[0].partition, make_bets(20)
        produce(broker, "events", lines(bets[:5]), partition=1 - theirs)
        wait_for(lambda: count(house, "archive"), 5)
        produce(broker, "events", lines(bets[5:]), partition=theirs)
        assert len(other.consume(15, 30)) == 15
        other.commit(asynchronous=False)
        assert house.status().sources[0].lag == 15
    wait_for(lambda: count(house, "archive"), 20)
    assert_bets_exact(house, bets)


@pytest.mark.slow
def test_two_projects_leave_each_other_alone(front, tmp_path):
    shop = write_project(tmp_path / "shop", SUMS.format(1), 'database = "shop"')
    logs = write_project(tmp_path / "logs", SUMS.format(1), 'database = "logs"')
    totals = "SELECT (SELECT sum(s) FROM shop.sums), (SELECT sum(s) FROM logs.sums)"

    def interrupt(what, *_):
        if what == "swapping":
            raise KeyboardInterrupt

    with rollhouse.open(logs) as house:
        house.plan()  # It has chosen its names before the other project takes them.
        with rollhouse.open(shop) as other:
            other.apply()
            other.insert("events", [{"k": 1, "n": 5}, {"k": 1, "n": "bad"}])
            write_project(shop, SUMS.format(2))
            with pytest.raises(KeyboardInterrupt):
                other.apply(progress=interrupt)
        # It stands for the stage of a batch that the other project committed a long time ago.
        front.sql(f"CREATE DATABASE {(stage := f'rollhouse_scratch_{int(time.time()) - 200_000:x}{0:012}')}")
        assert "is new on this server" in house.apply().notes[0]
        house.insert("events", [{"k": 1, "n": 7}])
        house.pause("sums")
        house.insert("events", [{"k": 2, "n": 1}])
        house.resume("sums")
        write_project(logs, SUMS.format(3))
        house.apply()
        assert [front.sql(f"EXISTS DATABASE {each}") for each in (stage, "rollhouse_change")] == ["1\n"] * 2
        assert front.sql("SHOW TABLES FROM rollhouse_replaced_logs").startswith("logs_sums")
        assert [(each.table, each.status) for each in house.verify().tables] == [("sums", "exact")]
        assert ([each.name for each in house.status().tables], list(house.dead_letters())) == (["events", "sums"], [])
        with pytest.raises(rollhouse.InputError, match=r"no table shop\.events"):
            house.insert("shop.events", [{"k": 1, "n": 1}])
        for sql in ("TRUNCATE TABLE shop.events", "DROP DATABASE shop"):
            with pytest.raises(rollhouse.ChangeRefusedError, match=r"shop\.events belongs to another project"):
                house.sql(sql)
        for sql in (
            "CREATE TABLE shop.events (k UInt8, n UInt8) ENGINE = MergeTree ORDER BY k",
            "CREATE MATERIALIZED VIEW spy ENGINE = MergeTree ORDER BY k AS SELECT k FROM shop.events",
        ):
            write_project(logs, SUMS.format(3) + sql)
            for command in (house.plan, house.apply):
                with pytest.raises(rollhouse.ChangeRefusedError, match='the one with database = "shop"'):
                    command()
        assert front.sql(totals) == "5\t24\n"
    third = write_project(tmp_path / "third", "CREATE TABLE t (x UInt8) ENGINE = Log", 'database = "logs"')
    with rollhouse.open(third) as house, pytest.raises(rollhouse.ChangeRefusedError, match="are another project"):
        house.apply()
    with rollhouse.open(shop) as house:
        house.apply()
        assert (front.sql(totals), count(house, "default.rollhouse_dead_letters")) == ("10\t24\n", 1)


@pytest.mark.slow
def test_state_that_names_no_database_stays_with_its_project(front, tmp_path):
    """The first release left it so for an aggregate that `run` had created."""
    shop = write_project(tmp_path / "shop", SUMS.format(1), 'database = "shop"')
    (shop / "a.csv").write_text("k,n\n1,2\n")
    with rollhouse.open(shop) as house:
        house.apply()
        house.load("events", shop / "a.csv")
        journal = house._access.owner.target.journal
        journal.commit([journal.database.remove()])
    with rollhouse.open(write_project(tmp_path / "other", SUMS.format(1), "")) as house:
        assert {step.action for step in house.apply().steps} == {"create"}
    with rollhouse.open(shop) as house:
        house.load("events", shop / "a.csv")
        assert (house.plan().steps, count(house, "events")) == ((), 1)
    assert front.sql("SHOW DATABASES LIKE 'rollhouse_state%'").split() == ["rollhouse_state", "rollhouse_state_default"]


OVERRIDES = """
    database = "shop"
    [sources.q]
    fields = { a = "x", b = "y" }
    max_silence = "5m"
    brokers = "127.0.0.1:2"
    [[aggregates]]
    context = "shop"
    name = "order"
    topic = "commits"
    [targets.staging]
    url = "http://127.0.0.1:1"
    Database = "stage"
    brokers = "127.0.0.1:3"
    group-suffix = "-s"
    [targets.staging.sources.shop_order]
    topic = "commits-s"
    group = "own"
    batch_size = 5
    [targets.staging.sources.stage.q]
    Kafka_Topic_List = ["t1", "t2"]
    fields = { b = "z" }
    max_silence = false
    """


def test_commands_that_never_connect_see_the_overrides(tmp_path):
    sql = """CREATE TABLE q (a UInt8, b UInt8) ENGINE = Kafka('127.0.0.1:1', 't', 'g', 'JSONEachRow') SETTINGS kafka_client_id = 'me';
        CREATE MATERIALIZED VIEW kept ENGINE = MergeTree ORDER BY a AS SELECT a, b FROM q"""
    write_project(tmp_path, sql, OVERRIDES)
    chosen = choose_target(tmp_path, "staging")
    settings = settings_for(tmp_path, chosen)
    source = settings.source(Name("stage", "q"))
    assert (source.fields, source.max_silence) == ({"a": "x", "b": "z"}, None)
    assert settings.source(Name("stage", "shop_order_state_events")).batch_size == 5
    with scratch_owner(tmp_path, chosen) as scratch:
        assert "CREATE TABLE stage.kept" in str([step.sql for step in scratch.plan(chosen).steps])
        schema = scratch._call.__self__.owner.project.read_schema()
        assert {str(name): (each.brokers, each.topics, each.group) for name, each in schema.subscriptions.items()} == {
            "stage.q": ("127.0.0.1:3", ("t1", "t2"), "g-s"),
            "stage.shop_order_state_events": ("127.0.0.1:3", ("commits-s",), "own"),
        }
        table = overridden(schema.migrations.objects[Name("stage", "q")].statement, {"kafka_topic_list": "u"})
        assert (Subscription.for_engine(table).topics, table.settings) == (("u",), {"kafka_client_id": "me"})
        for more, words in [
            (
                "[targets.staging.sources.qq]\ngroup = 'g'",
                "targets.staging.sources.qq: no file declares a table stage.qq",
            ),
            ("[targets.staging.sources.kept]\ngroup = 'g'", "stage.kept is neither a Kafka table nor an aggregate"),
            ("topcis_ = 't'", "targets.staging.sources.stage.q: there is no setting 'topcis_'; did you mean topics?"),
            ("primary_key = 'a'", "targets.staging.sources.stage.q: encodings and primary_key have no effect"),
            ("[targets.dev]\nurl = 'http://127.0.0.1:1'\ngroup = 'g'", "targets.dev: group is set for each table"),
            ("[targets.dev]\nurl = 'http://me@127.0.0.1:1'\ndatabase = 'stage'", "their events would be mixed"),
        ]:
            (tmp_path / "rollhouse.toml").write_text(OVERRIDES + more)
            with pytest.raises(rollhouse.SettingsError) as refusal:
                scratch.plan(chosen)
            assert words in str(refusal.value)
        prod = "[targets.prod]\nurl = 'http://127.0.0.1:2'\nplaceholders = { '${X}' = 'x' }"
        staging = "[targets.staging]\nurl = 'http://127.0.0.1:1'\ndatabase = 'stage'\nplaceholders = { '${X}' = 'y' }"
        (tmp_path / "rollhouse.toml").write_text(f"{staging}\n{prod}")
        with pytest.raises(rollhouse.SettingsError, match=r'in one consumer group.* group_suffix = "-staging"'):
            scratch.plan(chosen)
        write_project(tmp_path, sql.replace("'g'", "'g-${X}'"))
        assert scratch.plan(chosen).steps
