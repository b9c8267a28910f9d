import pytest
from support import assert_bets_exact, bets_schema, count, kafka_engine, lines, make_bets, produce, wait_for

import rollhouse
from rollhouse.project.kafka_tables import Subscription
from rollhouse.sql.quoting import Name

TOPICS = ["__consumer_offsets", "_schemas", "events", "events.de", "events.fr.1", "eventsX", "old.events.de"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"^events\..*", ["events.de", "events.fr.1"]),
        ("^events", ["events", "events.de", "events.fr.1", "eventsX"]),
        ("^events$", ["events"]),
        (r"^eventsX|events\.de", ["events.de", "eventsX"]),
        ("^.*[[:digit:]]$", ["events.fr.1"]),
        ("^.*", TOPICS[2:]),
        ("^.*s$", ["events"]),
        ("^_s.*", ["_schemas"]),
    ],
)
def test_a_pattern_matches_from_the_start_and_internal_topics_only_on_purpose(pattern, expected):
    assert Subscription(Name("default", "q"), "", (pattern,), "", "", {}, {}).matching(TOPICS) == expected


@pytest.mark.embedded
def test_new_topics_are_read_from_their_start_once_through_a_kill(serve, start, broker, tmp_path, monkeypatch):
    """The topics have the same partition numbers, and share batches."""
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)
    bets = make_bets(900)

    def create(topic, some):
        broker.create_topic(topic, 2)
        produce(broker, topic, lines(some))

    create("events.de", bets[:100])
    create("events.fr", bets[100:300])
    create("eventsXy", make_bets(5, first=5000))
    run, house = serve(bets_schema(kafka_engine(r"^events\\.[a-z]{1,2}$")))
    wait_for(lambda: count(house, "archive"), 300)
    create("events.us", bets[300:600])
    wait_for(lambda: count(house, "archive"), 600)
    produce(broker, "events.de", lines(bets[600:700]))
    run.kill()
    create("events.jp", bets[700:])
    with rollhouse.open(tmp_path) as alone:
        assert alone.status().sources[0].lag == 900 - count(alone, "archive")
    start()
    wait_for(lambda: count(house, "archive"), 900)
    assert_bets_exact(house, bets)
    house.replay("bets")
    assert_bets_exact(house, bets)
