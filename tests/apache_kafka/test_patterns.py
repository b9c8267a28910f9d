"""Patterns of topics on a broker that has internal topics, and on which topics come and go."""

import pytest
from support import assert_bets_exact, bets_schema, count, kafka_engine, lines, make_bets, produce, wait_for

from rollhouse.errors import ChangeRefusedError

pytestmark = pytest.mark.apache_kafka


@pytest.mark.parametrize("target", ["server"], indirect=True)
def test_topics_come_and_go_for_a_member_of_the_group(serve, broker, monkeypatch):
    monkeypatch.setenv("ROLLHOUSE_KAFKA_BROKERS", broker.address)
    bets = make_bets(60)

    def create(topic, some):
        broker.create_topic(topic, 1)
        produce(broker, topic, lines(some))

    create("_schemas", make_bets(5, first=100))
    create("named", bets[:10])
    run, house = serve(bets_schema(kafka_engine("named, ^.*s$")), "sources.bets.on_log_reset = 'earliest'")
    wait_for(lambda: count(house, "archive"), 10)
    create("firsts", bets[10:20])
    create("seconds", bets[20:30])
    wait_for(lambda: count(house, "archive"), 30)
    assert "__consumer_offsets" in broker.admin.list_topics(timeout=30).topics

    broker.delete_topic("firsts")
    produce(broker, "seconds", lines(bets[30:40]))
    wait_for(lambda: count(house, "archive"), 40)
    assert house.status().sources[0].lag == 0
    with pytest.raises(ChangeRefusedError, match="firsts, which has been deleted"):
        house.replay("bets")
    assert_bets_exact(house, bets[:40])
    house.replay("bets", allow_drop=True)
    assert_bets_exact(house, bets[:10] + bets[20:40])

    create("firsts", bets[40:])
    wait_for(lambda: count(house, "archive"), 50)
    run.stop()
    assert_bets_exact(house, bets[:10] + bets[20:])
    assert list(house.dead_letters()) == []
