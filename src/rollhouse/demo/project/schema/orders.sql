-- Each message is the newest version of an order. The rollups follow every change of status, amount or existence.

CREATE TABLE order_changes
(
    id        UInt64,
    placed_at DateTime,
    country   LowCardinality(String),
    status    LowCardinality(String),
    amount    Decimal(12, 2),
    version   UInt32,
    deleted   UInt8
)
ENGINE = Kafka
SETTINGS kafka_broker_list = '127.0.0.1:9092', kafka_topic_list = 'orders',
         kafka_group_name = 'rollhouse-demo', kafka_format = 'JSONEachRow';

CREATE TABLE orders
(
    id        UInt64,
    placed_at DateTime,
    country   LowCardinality(String),
    status    LowCardinality(String),
    amount    Decimal(12, 2),
    version   UInt32,
    deleted   UInt8
)
ENGINE = ReplacingMergeTree(version, deleted)
ORDER BY id;

CREATE MATERIALIZED VIEW orders_view TO orders AS SELECT * FROM order_changes;

CREATE TABLE by_minute
(
    minute  DateTime,
    country LowCardinality(String),
    status  LowCardinality(String),
    orders  Int64,
    revenue Decimal(38, 2)
)
ENGINE = SummingMergeTree
ORDER BY (minute, country, status);

CREATE MATERIALIZED VIEW by_minute_view TO by_minute AS
SELECT toStartOfMinute(placed_at) AS minute, country, status, count() AS orders, sum(amount) AS revenue
FROM orders FINAL
GROUP BY minute, country, status;

CREATE MATERIALIZED VIEW by_hour ENGINE = SummingMergeTree ORDER BY (hour, country, status) AS
SELECT toStartOfHour(minute) AS hour, country, status, sum(orders) AS orders, sum(revenue) AS revenue
FROM by_minute
GROUP BY hour, country, status;

CREATE MATERIALIZED VIEW by_day ENGINE = SummingMergeTree ORDER BY (day, country, status) AS
SELECT toDate(hour) AS day, country, status, sum(orders) AS orders, sum(revenue) AS revenue
FROM by_hour
GROUP BY day, country, status;

-- Every version is kept as well.
CREATE MATERIALIZED VIEW order_history ENGINE = MergeTree ORDER BY (id, version) AS SELECT * FROM order_changes;
