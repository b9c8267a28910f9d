-- PostgreSQL's table `orders`, as Debezium sends it, and rollups that follow each update and delete.

CREATE TABLE order_changes
(
    id       UInt64,
    status   LowCardinality(String),
    amount   Decimal(12, 2),
    placed   Date,
    _version UInt64,
    _deleted UInt8
)
ENGINE = Kafka
SETTINGS kafka_broker_list = '127.0.0.1:9092', kafka_topic_list = 'shop.public.orders',
         kafka_group_name = 'rollhouse-orders', kafka_format = 'JSONEachRow';

-- Sorted by the primary key, so that each version of a row replaces the one before.
CREATE TABLE orders
(
    id       UInt64,
    status   LowCardinality(String),
    amount   Decimal(12, 2),
    placed   Date,
    _version UInt64,
    _deleted UInt8
)
ENGINE = ReplacingMergeTree(_version, _deleted)
ORDER BY id;

CREATE MATERIALIZED VIEW orders_view TO orders AS SELECT * FROM order_changes;

-- The columns are signed, because a row that changes is taken back.
CREATE TABLE daily_orders
(
    day     Date,
    status  LowCardinality(String),
    orders  Int64,
    revenue Decimal(38, 2)
)
ENGINE = SummingMergeTree
ORDER BY (day, status);

CREATE MATERIALIZED VIEW daily_orders_view TO daily_orders AS
SELECT placed AS day, status, count() AS orders, sum(amount) AS revenue
FROM orders FINAL
GROUP BY day, status;
