"""Each rule on a faulty pipeline and on its nearest right one."""

import re
from pathlib import Path

import pytest
from support import write_project

from rollhouse.check.findings import RULES, SCOPED, check
from rollhouse.project.schema import read_schema
from rollhouse.project.settings import Settings
from rollhouse.project.sql_files import SqlFiles
from rollhouse.targets.embedded.engine import Embedded as Engine

pytestmark = pytest.mark.xdist_group("rules")

COLUMNS = (
    "at DateTime, shop String, kind String, buyer UInt32, qty UInt64, delta Int64, price Float64, note Nullable(String)"
)
SALES = f"CREATE TABLE sales ({COLUMNS}) ENGINE = MergeTree ORDER BY at;"
ORDERS = "CREATE TABLE orders (id UInt32, shop String, qty UInt64, v UInt32, gone UInt8) ENGINE = ReplacingMergeTree(v, gone) ORDER BY id;"
SUMMING, AGGREGATING = "SummingMergeTree ORDER BY shop", "AggregatingMergeTree ORDER BY shop"


def view(select, engine=SUMMING, name="t"):
    return f"CREATE MATERIALIZED VIEW {name} ENGINE = {engine} AS SELECT {select};"


def by_shop(measure, engine=SUMMING, rest="FROM sales GROUP BY shop", name="t"):
    return view(f"shop, {measure} {rest}", engine, name)


def into(columns, measure, engine=SUMMING, rest="FROM sales GROUP BY shop"):
    return f"CREATE TABLE t (shop String, {columns}) ENGINE = {engine}; CREATE MATERIALIZED VIEW v TO t AS SELECT shop, {measure} {rest};"


def table(columns, engine):
    return f"CREATE TABLE t ({columns}) ENGINE = {engine};"


def dictionary(source):
    layout = "LAYOUT(COMPLEX_KEY_HASHED()) LIFETIME(0)"
    return f"CREATE DICTIONARY d (shop String, n UInt64) PRIMARY KEY shop SOURCE(CLICKHOUSE({source})) {layout};"


BY_KIND = view(
    "shop, kind, count() AS n, max(qty) AS top FROM sales GROUP BY ALL", "SummingMergeTree ORDER BY (shop, kind)", "up"
).replace("max(qty)", "maxSimpleState(qty)")
PEAKS = "xMap Nested(k String, v UInt64)"
NARROWINGS = [
    ("[CAST(kind, 'Enum8(''a'' = 1, ''b'' = 2)')]", "Array(Enum8('a' = 1<|, 'b' = 2>))"),
    ("map(kind, CAST(kind, 'Enum8(''a'' = 1)'))", "Map(String, Enum8('<b|a>' = 1))"),
    ("[CAST((qty, delta), 'Tuple(a UInt64, b Int64)')]", "Array(Tuple(<c|b> Int64, a UInt64))"),
    ("map(kind, [delta])", "Map(String, Array(<Float64|Int128>))"),
    ("<300|200>", "UInt8"),
    ("<qty|qty = 1>", "Bool"),
    ("<price|floor(price / 60) * 60>", "Int64"),
    ("<kind|toDate(at)>", "Date"),
]
TOWNS = "CREATE DICTIONARY towns (shop String, town String) PRIMARY KEY shop SOURCE(NULL()) LAYOUT(COMPLEX_KEY_HASHED()) LIFETIME(0);"
TOWN = "dictGet('towns', 'town', shop)"
TOKYO_DAY = "toDate(at, 'Asia/Tokyo')"
DAYS = [
    (TOKYO_DAY, "DateTime('<UTC|Asia/Tokyo>')"),
    ("toStartOfMonth(at)", "Nullable(DateTime64(3, '<America/Lima|Etc/UTC>'))"),
    ("toStartOf<Day|Hour>(at, 'Asia/Tokyo')", "DateTime"),
    (f"toDateTime({TOKYO_DAY}<|, 'Asia/Tokyo'>)", "DateTime('Asia/Tokyo')"),
]
FOLDINGS = [
    "a = <avg|sum>(a), b = max(b)",
    "a = sum(a), b = <count()|sum(b)>",
    "a = sum(a), b = max(<a|b>)",
    "a = <2 * |>sum(a), b = uniq(d)",
    "a = any(a)< + 1|>, b = sum(b)",
    "a = sum(b), b = <any|sum>(b)",
    "a = <sum(a * a)|argMax(a, b)>, b = max(b)",
    "a = sum(a * b) / sum(b), b = <max|sum>(b)",
]
WINDOW = " SETTINGS non_replicated_deduplication_window = 9"
CURRENT = "FROM orders FINAL GROUP BY shop"
SIGNED = view("shop, toInt64(1) AS n FROM orders FINAL", name="up")
LISTS = [
    ("groupArrayArray", "arrayFilter(x -> x != <max(kind)|''>, groupArray(kind))"),
    ("groupArrayArray", "arrayConcat(arrayFlatten(groupArray([kind])), <['a']|emptyArrayString()>)"),
    ("groupArrayArray", "arrayFilter((x, y) -> y != '', groupArray(kind), groupArray(<note|shop>))"),
    ("groupUniqArrayArray", "arrayDistinct(<arrayPopBack|arrayReverse>(groupArray(kind)))"),
]
DEPENDENT = " SETTINGS allow_dimensions_outside_sorting_key = 1"
FACETS = "SummingMergeTree ORDER BY (facet, choice)"
BY_SHOP = "'shop' AS facet, shop AS choice, count() AS n FROM sales GROUP BY choice"


def united(first, second, outer="*", rest="", engine=FACETS):
    return view(f"{outer} FROM (SELECT {first} UNION ALL SELECT {second}) {rest}", engine)


ANEW, REPLACING = "x UInt64, v UInt8, gone UInt8", "ReplacingMergeTree(v, gone) ORDER BY shop"

# The rule, and SQL in which `<wrong|right>` marks the difference.
CASES = [
    ("cannot-follow", ORDERS + into("n Int64", "count() AS n", rest="FROM <sales|orders> FINAL GROUP BY shop")),
    ("cannot-follow", ORDERS + into("n Int64", "count() AS n", "<|Summing>MergeTree ORDER BY shop", CURRENT)),
    ("cannot-follow", ORDERS + into("n Int64", "count() AS n", rest=CURRENT + "< HAVING n != 1|>")),
    ("cannot-follow", ORDERS + into("n Int64", "count() AS n", rest=CURRENT + "< LIMIT 5|>")),
    ("cannot-follow", ORDERS + into("n Int64", "count() AS n", rest="FROM orders FINAL <JOIN sales USING (shop) |>GROUP BY shop")),
    ("cannot-follow", ORDERS + into(ANEW, "max(qty) AS x", "ReplacingMergeTree(v<|, gone>) ORDER BY shop", CURRENT + " HAVING x != 1")),
    ("cannot-follow", ORDERS + into(ANEW, "max(qty) AS x<, 1 AS v|>", REPLACING, CURRENT)),
    ("cannot-follow", ORDERS + into(ANEW, "max(qty) AS x", REPLACING + "< PARTITION BY x|>", CURRENT)),
    ("cannot-follow", ORDERS + into(ANEW, "max(qty) AS x", REPLACING, CURRENT + "<, id|>")),
    ("cannot-follow", ORDERS + into(ANEW, "id AS x", REPLACING.replace("shop", "<shop|(shop, x)>"), "FROM orders FINAL")),
    ("cannot-take-back", ORDERS + into("n <UInt64|Int64>", "count() AS n", rest=CURRENT)),
    ("cannot-take-back", ORDERS + "/* rollhouse: ignore cannot-take-back */" + by_shop("<count()|toInt64(count())> AS n", rest=CURRENT)),
    ("cannot-take-back", ORDERS + into("x Int64", "<max(qty)|2 * sum(id) - countIf(qty = 1)> AS x", rest=CURRENT)),
    ("cannot-take-back", ORDERS + into("x Float64", "<avg|sum>(qty) AS x", rest=CURRENT)),
    *(("cannot-take-back", ORDERS + by_shop(f"<{each}|avg>State(qty) AS x", AGGREGATING, CURRENT)) for each in ("min", "uniq", "quantile", "sumDistinct")),
    ("cannot-take-back", ORDERS + SIGNED + by_shop("<uniqState(length(shop))|sumState(n)> AS x", AGGREGATING, "FROM up GROUP BY shop")),
    ("cannot-take-back", ORDERS + SIGNED + into("n <UInt64|Int64>", "sum(n) AS n", rest="FROM up GROUP BY shop")),
    ("reads-partial-rows", ORDERS + SIGNED + into("x Int64", "sum(<n * n|n>) AS x", rest="FROM up GROUP BY shop")),
    ("forgets-versions", ORDERS.replace("BY id", "BY id< TTL toDateTime(v) + 9|>") + SIGNED),
    ("forgets-versions", ORDERS.replace("BY id", "BY id SETTINGS allow_experimental_replacing_merge_with_cleanup = <1|0>") + SIGNED),
    ("forgets-versions", ORDERS + SIGNED + into("day Date, n Int64", "toDate(0) AS day, n", "SummingMergeTree ORDER BY (shop, day)< TTL day + 9|>", "FROM up")),
    ("cannot-follow", ORDERS + into("n Int64", "countIf(<_partition_id|shop> = 'a') AS n", rest=CURRENT)),
    ("cannot-follow", ORDERS + into("n Int64", "count() AS n", rest=CURRENT + " SETTINGS <do_not_merge_across_partitions_select_final|max_threads> = 1")),
    ("cannot-follow", ORDERS + into(ANEW, "max(qty) AS x", REPLACING, "FROM orders FINAL <LEFT ARRAY JOIN range(id) AS r |>GROUP BY shop")),
    ("cannot-follow", ORDERS + into(f"{ANEW}, id <UInt8|UInt64>", "id, max(qty) AS x", REPLACING.replace("shop", "(shop, id)"), CURRENT + ", id")),
    ("not-repeatable", ORDERS.replace("gone UInt8", "gone UInt8, a UInt32 ALIAS <toUInt32(now())|5> - v, b UInt32 ALIAS a") + into("n Int64", "sum(b) AS n", rest=CURRENT)),
    ("not-repeatable", ORDERS + TOWNS + into("n Int64", f"countIf(<{TOWN}|shop> = 'a') AS n", rest=CURRENT)),
    ("not-repeatable", ORDERS + into("n Int64", "count() AS n", rest="FROM orders FINAL WHERE v != <toUInt32(now())|5> GROUP BY shop")),
    ("leaves-a-residue", ORDERS + into("n Int64, x <Float64|Int128>", "count() AS n, sum(qty) AS x", rest=CURRENT)),
    ("leaves-a-residue", ORDERS + into("n Int64, x <Nullable(Int64)|Int64>", "count() AS n, sum(nullIf(id, 1)) AS x", rest=CURRENT)),
    ("leaves-a-residue", ORDERS + into("n Int64", "count<If(qty = 1)|()> AS n", rest=CURRENT)),
    ("key-misses-group", view("shop, kind, count() AS n FROM sales GROUP BY ALL", "SummingMergeTree ORDER BY <shop|(shop, cityHash64(kind))>")),
    ("key-misses-group", view("toStartOfHour(at) AS h, toDate(at) AS d, count() AS n FROM sales GROUP BY ALL", "SummingMergeTree ORDER BY <d|h>")),
    ("key-misses-group", view("<toMonday|toDate>(at) AS w, toStartOfMonth(at) AS m, count() AS n FROM sales GROUP BY ALL", "SummingMergeTree ORDER BY w")),
    ("dimension-summed", by_shop("length(shop) AS size, count() AS n", "SummingMergeTree<|(n)> ORDER BY shop", "FROM sales GROUP BY ALL")),
    ("aggregate-in-key", by_shop("max(at) AS last, count() AS n", "SummingMergeTree ORDER BY (shop<, last|>)").replace("max(", "<max|maxSimpleState>(")),
    ("unfilled-column", into("day Date, n UInt64", "<|toDate(at) AS day, >count() AS n", "SummingMergeTree ORDER BY (shop, day) TTL day + 9", "FROM sales GROUP BY ALL")),
    ("version-in-key", table("id UInt8, sign Int8", "CollapsingMergeTree(sign) ORDER BY (id<, sign|>)")),
    ("versions-across-partitions", table("id UInt8, state String", "ReplacingMergeTree PARTITION BY <state|id % 4> ORDER BY id")),
    ("not-additive", by_shop("count() AS n, <sum(price) / count()|sum(price) / 100> AS x")),
    ("not-additive", by_shop("count() AS n, <round(sum(price))|sum(round(price))> AS x")),
    ("not-additive", by_shop("<max(qty)|countIf(qty = 1) + 2 * sum(qty)> AS x")),
    ("not-additive", by_shop("<count() + 1|ifNull(sumOrNull(qty), 0)> AS x")),
    ("not-additive", into("x SimpleAggregateFunction(sum, UInt64)", "count(<DISTINCT |>buyer) AS x", AGGREGATING)),
    ("not-additive", by_shop("count() AS n, round(sum(toDecimal64(price, 2)), <1|2>) AS x")),
    ("not-additive", by_shop("count() AS n, <toUInt64(sum(price))|toUInt64(sum(round(price)))> AS x")),
    ("not-additive", by_shop("count() AS n, toDecimal64(sum(toDecimal64(price, 3)), <2|4>) AS x")),
    ("not-additive", by_shop("count() AS n, sum(<toDecimal64(price, 2)|qty>) / 100 AS x")),
    ("not-additive", by_shop("count() AS n, sum(qty) + <sum(length(note))|ifNull(sum(length(note)), 0)> AS x")),
    ("not-additive", by_shop("count() AS n, coalesce(sumOrNullIf(qty, kind = 'a'), <sum(qty)|0>) AS x")),
    ("not-additive", by_shop("count() AS n, <sumDistinct(qty)|sumArray([qty])> AS x")),
    ("not-additive", into(PEAKS, "<maxMap|sumMap>([kind], [qty]).1 AS `xMap.k`, <maxMap|sumMap>([kind], [qty]).2 AS `xMap.v`")),
    ("not-additive", into(PEAKS, "[kind] AS `xMap.k`, [<uniq(buyer)|count()>] AS `xMap.v`", rest="FROM sales GROUP BY shop, kind")),
    ("not-additive", into(PEAKS, "groupArray(kind) AS `xMap.k`, <groupUniqArray|groupArray>(qty) AS `xMap.v`")),
    *(("not-additive", table("d Date, a Float64, b Float64", f"MergeTree ORDER BY d TTL d + 9 GROUP BY d SET {folding}")) for folding in FOLDINGS),
    ("aggregate-not-merged", into(PEAKS.replace("k String", "k <Float64|Int64>"), "groupArray(delta) AS `xMap.k`, groupArray(qty) AS `xMap.v`")),
    ("merged-another-way", into("x SimpleAggregateFunction(<max|maxMap>, Map(String, UInt64))", "maxMap(map(kind, qty)) AS x", AGGREGATING)),
    ("merged-another-way", into("x SimpleAggregateFunction(max, Array(UInt64))", "<maxForEach|maxDistinct>([qty, buyer]) AS x", AGGREGATING)),
    ("merged-another-way", into("x SimpleAggregateFunction(max, String)", "<CAST(max(qty), 'String')|max(toString(qty))> AS x", AGGREGATING)),
    ("merged-another-way", into("x SimpleAggregateFunction(groupBitOr, UInt64)", "groupBitOr(qty)< + 1|> AS x", AGGREGATING)),
    ("merged-another-way", into("x SimpleAggregateFunction(groupArrayArray, Array(String))", "<arrayDistinct(|arrayMap(upper, >groupArray(kind)) AS x", AGGREGATING)),
    ("merged-another-way", into("x SimpleAggregateFunction(groupUniqArrayArray, Array(String))", "groupUniqArray<(3)|>(kind) AS x", AGGREGATING)),
    ("empty-aggregate-default", into("x SimpleAggregateFunction(min, <UInt64|Nullable(UInt64)>)", "minArray<|OrNull>(range(qty)) AS x", AGGREGATING)),
    ("merged-another-way", into("x SimpleAggregateFunction(max, <String|UInt64>)", "greatest(max(qty), max(buyer)) AS x", AGGREGATING)),
    ("merged-another-way", into("x SimpleAggregateFunction(sumMap, Map(String, UInt64))", "map('n', count(), 'q', <max|sum>(qty)) AS x", AGGREGATING)),
    ("merged-another-way", into("x SimpleAggregateFunction(groupArrayArray, Array(String))", "if(shop = 'a', groupArray(kind), [<'none'|>]) AS x", AGGREGATING)),
    ("sum-overflows", table("d Date, a UInt<8|64>", "MergeTree ORDER BY d TTL d + 9 GROUP BY d SET a = sum(a)")),
    ("empty-aggregate-default", by_shop("count() AS n, any<|SimpleState>(note) AS x")),
    ("empty-aggregate-default", by_shop("count() AS n, <anyIf(kind, qty = 1)|any(kind)> AS x")),
    ("reads-partial-rows", BY_KIND + by_shop("sum(<top|n>) AS x", rest="FROM up GROUP BY shop")),
    ("reads-partial-rows", BY_KIND + by_shop("toUInt64(<top|n>) AS x", rest="FROM up")),
    ("reads-partial-rows", BY_KIND + by_shop("argMaxState(kind, <n|top>) AS x", AGGREGATING, "FROM up GROUP BY shop")),
    ("reads-partial-rows", BY_KIND + by_shop("<argMaxState(n, kind)|maxState(top)> AS x", AGGREGATING, "FROM up GROUP BY shop")),
    ("reads-partial-rows", BY_KIND + by_shop("sumMapState([kind], [<top|n>]) AS x", AGGREGATING, "FROM up GROUP BY shop")),
    ("counts-replaced-rows", ORDERS + by_shop("<maxIntersectionsState(id, id)|maxState(id)> AS x", AGGREGATING, "FROM orders GROUP BY shop")),
    ("never-fires", table("shop String, qty UInt64", "MergeTree ORDER BY shop") + "CREATE MATERIALIZED VIEW r REFRESH EVERY 1 DAY <|APPEND> TO t AS SELECT shop, qty FROM sales;" + view("* FROM t", "MergeTree ORDER BY shop", "copy")),
    ("refresh-appends-again", table("shop String, qty UInt64", "MergeTree ORDER BY shop") + "CREATE MATERIALIZED VIEW r REFRESH EVERY 1 DAY APPEND TO t AS SELECT shop, qty FROM sales;" + view("* FROM t", "<Summing|Replacing>MergeTree ORDER BY shop", "copy")),
    ("sum-overflows", into("n UInt64", "toUInt<8|64>(count()) AS n")),
    ("having-per-insert", by_shop("count() AS n", rest="FROM sales GROUP BY shop HAVING shop != '' AND n > <1|0>")),
    ("window-per-insert", view("shop, <rowNumberInAllBlocks()|qty> AS n FROM sales", "MergeTree ORDER BY shop")),
    ("merged-another-way", into("x SimpleAggregateFunction(max, UInt64)", "<sum|max>(qty) AS x", AGGREGATING)),
    ("merged-another-way", into("x SimpleAggregateFunction(min, Date)", "toDate(<max|min>(at)) AS x", AGGREGATING)),
    ("aggregate-not-merged", by_shop("count() AS n, <groupUniqArray|any>(kind) AS x")),
    ("aggregate-not-merged", by_shop("count() AS n, sum(qty) AS x", "SummingMergeTree(<n|(n, x)>) ORDER BY shop")),
    ("aggregate-replaced", by_shop("max(at) AS last, <argMin|argMax>(kind, at) AS x", "ReplacingMergeTree(last) ORDER BY shop")),
    ("aggregate-replaced", by_shop("max(at) AS last, argMax(<note, at)|tuple(note), at).1> AS x", "ReplacingMergeTree(last) ORDER BY shop")),
    ("partial-rows", by_shop("<uniq|uniqState>(buyer) AS x", "MergeTree ORDER BY shop")),
    ("arbitrary-value", by_shop("<kind|upper(shop)> AS x, qty", rest="FROM sales")),
    ("empty-aggregate-default", into("x SimpleAggregateFunction(<min|max>, UInt64)", "<min|max>If(qty, kind = 'a') AS x", AGGREGATING)),
    ("zero-rows-vanish", by_shop("sum(delta) AS x<|, count() AS n>")),
    ("stale-computed-column", table("k UInt8, a UInt64, b UInt64 MATERIALIZED a * <a|2>", "SummingMergeTree ORDER BY k")),
    ("stale-projection", table("k UInt8, PROJECTION p (SELECT count())", "ReplacingMergeTree ORDER BY k SETTINGS deduplicate_merge_projection_mode = '<ignore|drop>'")),
    ("having-per-insert", by_shop("count() AS n", rest="FROM sales GROUP BY shop HAVING <n|shop> != '1'")),
    ("having-per-insert", view("* FROM (SELECT shop, count() AS n FROM sales GROUP BY shop) WHERE <n|shop> != '1'")),
    ("limit-per-insert", by_shop("qty", "MergeTree ORDER BY shop", "FROM sales <LIMIT 1 BY shop|>")),
    ("distinct-per-insert", view("DISTINCT shop FROM sales", "<|Replacing>MergeTree ORDER BY shop")),
    ("window-per-insert", by_shop("<sum(qty) OVER (ORDER BY at)|qty> AS x", "MergeTree ORDER BY shop", "FROM sales")),
    ("aggregate-of-aggregate", by_shop("<maxState|sumState>(n) AS x", AGGREGATING, "FROM (SELECT shop, kind, count() AS n FROM sales GROUP BY ALL) GROUP BY shop")),
    ("depends-on-clock", view("toDate(<now()|at>) AS day, count() AS n FROM sales GROUP BY day", "SummingMergeTree ORDER BY day")),
    ("alias-shadows-column", view("lower(shop) AS shop, count() AS n FROM sales WHERE <|sales.>shop != 'A' GROUP BY shop")),
    ("join-per-insert", ORDERS + by_shop("count() AS n", rest="FROM sales WHERE buyer IN (<SELECT id FROM orders|1, 2>) GROUP BY shop")),
    ("join-unmerged", ORDERS + view("sales.shop AS shop, count() AS n FROM sales JOIN orders <|FINAL> ON buyer = id GROUP BY shop")),
    ("reads-own-source", by_shop("count() AS n", rest="FROM sales WHERE qty = <(SELECT max(qty) FROM sales)|1> GROUP BY shop")),
    ("union-in-view", by_shop("qty", rest="FROM sales <UNION ALL SELECT kind, qty FROM sales|>")),
    ("never-fires", table("shop String, qty UInt64", "Merge('default', 'sales')") + by_shop("qty", rest="FROM <t|sales>", name="u")),
    ("never-fires", "CREATE VIEW shown AS SELECT * FROM sales;" + by_shop("qty", rest="FROM <shown|sales>")),
    ("reads-partial-rows", BY_KIND + by_shop("sum(n) AS x", rest="FROM up WHERE <n|kind> != '1' GROUP BY shop")),
    ("reads-partial-rows", BY_KIND + by_shop("maxSimpleState(<n|top>) AS x", rest="FROM up GROUP BY shop")),
    ("reads-partial-rows", BY_KIND + by_shop("sum(n * <n|length(kind)>) AS x", rest="FROM up GROUP BY shop")),
    ("counted-twice", BY_KIND + into("n UInt64", "count() AS n", rest="FROM sales WHERE kind = 'a' GROUP BY shop") + "CREATE MATERIALIZED VIEW w TO t AS SELECT shop, count() AS n FROM sales WHERE kind = '<a|b>' GROUP BY shop"),
    ("counts-replaced-rows", ORDERS + by_shop("<avgState(qty)|uniqState(id)> AS x", AGGREGATING, "FROM orders GROUP BY shop")),
    ("counts-replaced-rows", "CREATE TABLE c (shop String, s Int8) ENGINE = CollapsingMergeTree(s) ORDER BY shop;" + by_shop("<count()|sum(s)> AS x", rest="FROM c GROUP BY shop")),
    ("keeps-replaced-values", ORDERS.replace("(v, gone)", "(v)") + view("id, <maxState(qty)|argMaxState(qty, v)> AS x FROM orders GROUP BY id", "AggregatingMergeTree ORDER BY id")),
    ("join-unmerged", ORDERS + "CREATE VIEW shown AS SELECT * FROM orders <|FINAL>;" + view("sales.shop AS shop, count() AS n FROM sales JOIN shown ON buyer = id GROUP BY shop")),
    ("join-per-insert", table("id UInt32", "Set") + by_shop("count() AS n", rest="FROM sales WHERE buyer IN <t|(1, 2)> GROUP BY shop", name="u")),
    ("lookup-per-insert", TOWNS + view(f"<{TOWN}|shop> AS town, count() AS n FROM sales GROUP BY town", "SummingMergeTree ORDER BY town")),
    ("lookup-per-insert", TOWNS + by_shop("count() AS n", rest="FROM sales WHERE <dictHas('towns', shop)|qty> GROUP BY shop")),
    ("lookup-per-insert", TOWNS + by_shop(f"sum(qty * length(<{TOWN}|kind>)) AS n")),
    ("lookup-per-insert", TOWNS + into(f"town String <MATERIALIZED|ALIAS> {TOWN}, n UInt64", "count() AS n", "SummingMergeTree ORDER BY (shop<, town|>)")),
    *(("lookup-per-insert", TOWNS + f"CREATE TABLE s (shop String, town String {kind} {TOWN}) ENGINE = MergeTree ORDER BY shop;" + view("<town|shop> AS k, count() AS n FROM s GROUP BY k", "SummingMergeTree ORDER BY k")) for kind in ("DEFAULT", "ALIAS")),
    ("lookup-per-insert", TOWNS + view(f"shop, {TOWN} AS town FROM sales", "Null", "s") + view("<town|shop> AS k, count() AS n FROM s GROUP BY k", "SummingMergeTree ORDER BY k")),
    ("lookup-per-insert", "CREATE TABLE j (shop String, town String) ENGINE = Join(ANY, LEFT, shop);" + view("<joinGet('j', 'town', shop)|shop> AS k, qty FROM sales", "SummingMergeTree ORDER BY k")),
    ("counts-replaced-rows", ORDERS + "CREATE MATERIALIZED VIEW r REFRESH EVERY 1 DAY ENGINE = Memory AS SELECT sum(qty) FROM orders <|FINAL>"),
    ("counts-replaced-rows", ORDERS + dictionary("QUERY 'SELECT shop, sum(qty) AS n FROM default.orders <|FINAL> GROUP BY shop'")),
    ("keeps-replaced-values", ORDERS + "CREATE MATERIALIZED VIEW r REFRESH EVERY 1 DAY ENGINE = <MergeTree|ReplacingMergeTree(v)> ORDER BY id AS SELECT * FROM orders"),
    ("reads-partial-rows", BY_KIND + "CREATE VIEW whole AS SELECT * FROM up FINAL;" + dictionary("TABLE '<up|whole>'")),
    ("keeps-replaced-values", ORDERS + dictionary("QUERY 'SELECT shop, qty AS n FROM default.orders <|FINAL>'")),
    ("counts-duplicates", view("* FROM sales", "<Replacing|>MergeTree ORDER BY buyer", "copy") + by_shop("count() AS n")),
    ("update-not-passed-on", ORDERS + view("id, v, gone FROM orders WHERE <qty|id> != 1", "ReplacingMergeTree(v, gone) ORDER BY id")),
    ("update-not-passed-on", ORDERS + view("id, v<|, gone> FROM orders", "ReplacingMergeTree(v<|, gone>) ORDER BY id")),
    ("narrowing-type", into("x <UInt64|Float64>", "sum(price) AS x")),
    ("narrowing-type", into("x <UInt16|UInt64>", "buyer AS x", "MergeTree ORDER BY shop", "FROM sales")),
    *(("narrowing-type", into(f"x {stored}", f"{value} AS x", "MergeTree ORDER BY shop", "FROM sales")) for value, stored in NARROWINGS),
    ("narrowing-type", into("x <UInt32|Int64>", "count() AS x")),
    ("narrowing-type", into("x Int64", "sum(<qty|buyer>) AS x")),
    ("sum-overflows", into("x UInt64", "sum<WithOverflow|>(buyer) AS x")),
    ("sum-overflows", into(PEAKS.replace("UInt64", "UInt<8|64>"), "[kind] AS `xMap.k`, [toUInt8(1)] AS `xMap.v`", rest="FROM sales")),
    ("sum-overflows", by_shop("toUInt<32|64>(count()) AS x")),
    *(("day-in-another-zone", into(f"x {stored}", f"{value} AS x", "MergeTree ORDER BY shop", "FROM sales")) for value, stored in DAYS),
    ("day-in-another-zone", into("x SimpleAggregateFunction(max, <DateTime|Date>)", f"max({TOKYO_DAY}) AS x", AGGREGATING)),
    ("day-in-another-zone", view(f"shop, {TOKYO_DAY} AS day FROM sales", "Null", "s") + into("x DateTime<|('Asia/Tokyo')>", "toMonday(day) AS x", "MergeTree ORDER BY shop", "FROM s")),
    ("null-into-required", into("x String", "note AS x", "MergeTree ORDER BY shop", "FROM sales WHERE <kind|note> != ''")),
    ("sum-overflows", into("n UInt64", "toUInt<8|64>(sum(qty)) + count() AS n")),
    ("null-into-required", into("x <String|Nullable(String)>", "note AS x", "MergeTree ORDER BY shop", "FROM sales")),
    ("unreadable-type", table("shop String, n <AggregateFunction(sum, UInt64)|UInt64>", "MergeTree ORDER BY shop")),
    ("ttl-omits-column", table("d Date, a UInt64, b UInt64", "MergeTree ORDER BY d TTL d + 9 GROUP BY d SET a = sum(a)<|, b = max(b)>")),
    ("ttl-ignores-key", table("k UInt8, d Date, n UInt64", "SummingMergeTree ORDER BY (k<|, d>) TTL d + 9")),
    ("refresh-forgets-history", table("d Date", "MergeTree ORDER BY d <TTL d + 9|>") + "CREATE MATERIALIZED VIEW r REFRESH EVERY 1 DAY ENGINE = Memory AS SELECT count() FROM t"),
    ("refresh-appends-again", table("n UInt64", "SummingMergeTree ORDER BY tuple()") + "CREATE MATERIALIZED VIEW r REFRESH EVERY 1 DAY <APPEND|> TO t AS SELECT count() AS n FROM sales"),
    ("deduplication-differs", by_shop("count() AS n", f"{SUMMING}<{WINDOW}|>")),
    *(("merged-another-way", into(f"x SimpleAggregateFunction({function}, Array(String))", f"{value} AS x", AGGREGATING)) for function, value in LISTS),
    ("narrowing-type", into("x Int64", "if(qty = 1, abs(floor(price, -1)) * <0.5|1e3>, 0) AS x", "MergeTree ORDER BY shop", "FROM sales")),
    ("key-misses-group", view("floor(delta / 60) * 60 AS m, toString(floor(delta / <90|3600>)) AS h, count() AS n FROM sales GROUP BY ALL", "SummingMergeTree ORDER BY m")),
    ("key-misses-group", view("[kind, shop] AS both, arrayJoin(both) AS one, count() AS n FROM sales GROUP BY ALL", "SummingMergeTree ORDER BY (both<|, one>)")),
    ("union-in-view", ORDERS + united(BY_SHOP, "'id', toString(qty) AS k, count() FROM <orders|sales> GROUP BY k")),
    ("not-additive", united(BY_SHOP, "'kind', kind AS n, <uniq(buyer)|count()> AS choice FROM sales GROUP BY 2")),
    ("having-per-insert", united(BY_SHOP, "'kind', kind, count() FROM sales GROUP BY kind HAVING count() != <1|0>")),
    ("limit-per-insert", united(BY_SHOP, "'kind', kind, 1 FROM sales< LIMIT 9|>")),
    ("key-misses-group", united("'a' AS facet, 'A' AS title, shop AS choice FROM sales", "'<a|b>', 'B', kind FROM sales", "*, count() AS n", "GROUP BY ALL")),
    ("distinct-per-insert", by_shop("countState() AS n", AGGREGATING, "FROM (SELECT shop FROM sales UNION <DISTINCT|ALL> SELECT kind FROM sales) GROUP BY shop")),
    ("distinct-per-insert", view("DISTINCT shop, count() AS n FROM sales GROUP BY shop<, kind|>")),
    ("aggregate-of-aggregate", united("shop, count() AS n FROM sales GROUP BY shop", "kind, <1|0> FROM sales GROUP BY kind", "shop, sum(n) AS n", "GROUP BY shop", SUMMING)),
    ("aggregate-of-aggregate", by_shop("n", rest="FROM (SELECT shop, count() AS n FROM sales GROUP BY shop<, kind|>) GROUP BY shop, n")),
    ("aggregate-of-aggregate", by_shop("n", AGGREGATING, "FROM (SELECT shop, <sum|max>SimpleState(qty) AS n FROM sales GROUP BY shop, kind) GROUP BY shop, n")),
    ("having-per-insert", by_shop("countIf(qty = 1) AS n<, count() AS m|>", rest="FROM sales GROUP BY shop HAVING n != 0")),
    ("reads-partial-rows", BY_KIND + by_shop("sum(n) AS x", rest="FROM up WHERE n != <1|0> GROUP BY shop")),
    ("reads-partial-rows", BY_KIND + by_shop("toUInt64(<1|n>) AS x", rest="FROM up")),
    ("reads-partial-rows", table("shop String, n UInt64", SUMMING) + by_shop("<count()|sum(n)> AS x", rest="FROM t GROUP BY shop", name="u")),
    ("keeps-replaced-values", ORDERS + view("shop, qty FROM <orders|sales>", "Null", "s") + by_shop("sum(qty) AS x", rest="FROM s GROUP BY shop")),
    ("counts-duplicates", view("DISTINCT <*|shop, kind> FROM sales", "ReplacingMergeTree ORDER BY shop", "copy") + by_shop("count() AS n")),
    ("counts-duplicates", view("buyer, at<, qty|> FROM sales", "ReplacingMergeTree(at) ORDER BY buyer", "copy") + by_shop("count() AS n")),
    ("arbitrary-value", table("shop String, kind String", f"{AGGREGATING}<|{DEPENDENT}>")),
    ("unused-result", into("n UInt64", "count() AS n<, 'a' AS remark|>")),
]  # fmt: skip


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules")
    engine = Engine(folder / "engine", fsync=False)

    def findings(sql):
        schema = read_schema(engine, SqlFiles(write_project(folder, SALES + sql), ["schema"]), Settings())
        assert not schema.problems
        return check(schema)

    yield findings
    engine.close()


@pytest.mark.parametrize(("rule", "sql"), CASES, ids=[rule for rule, _ in CASES])
def test_a_rule_tells_wrong_from_right(findings, rule, sql):
    wrong, right = (findings(re.sub(r"<([^<|]*)\|([^>]*)>", side, sql)) for side in (r"\1", r"\2"))
    assert rule in {finding.rule for finding in wrong}
    assert [finding for finding in right if finding.rule == rule or finding.severity == "error"] == []


@pytest.mark.parametrize(
    ("given", "stored", "where", "severity"),
    [
        ("Enum8('a' = 1, 'b' = 2)", "Enum8('a' = 1)", "1", "error"),
        ("Enum8('a' = 1, 'b' = 2)", "Enum8('a' = 1)", "x != 'b'", "warning"),
        ("Array(Tuple(e Enum8('a' = 1, 'b' = 2)))", "Array(Tuple(e Enum8('a' = 1)))", "1", "error"),
        ("Tuple(a UInt8, b UInt8)", "Tuple(a UInt8, c UInt8)", "1", "error"),
        ("Tuple(a UInt8, b UInt8)", "Tuple(a UInt8)", "1", "warning"),
    ],
)
def test_a_cast_is_an_error_only_if_it_is_certain_to_spoil_values(findings, given, stored, where, severity):
    sql = f"CREATE TABLE s (x {given}) ENGINE = Null;" + table(f"x {stored}", "MergeTree ORDER BY tuple()")
    [finding] = findings(f"{sql} CREATE MATERIALIZED VIEW v TO t AS SELECT x FROM s WHERE {where}")
    assert (finding.rule, finding.severity) == ("narrowing-type", severity)


GROUPS = "kind, note, count() AS n FROM sales GROUP BY ALL"
PEAK = "CREATE TABLE up (shop String, x SimpleAggregateFunction(max, UInt64), u AggregateFunction(uniq, UInt8)) ENGINE = AggregatingMergeTree ORDER BY shop;"


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        (view(f"shop, {GROUPS}"), "error key-misses-group kind and note"),
        (view(f"shop, {GROUPS}", SUMMING + DEPENDENT), "warning key-misses-group kind and note"),
        (view(f"shop, buyer, {GROUPS}", SUMMING + DEPENDENT), "error key-misses-group buyer, kind and note"),
        (by_shop("count() AS n, sum(qty) AS x", "ReplacingMergeTree ORDER BY shop"), "error aggregate-replaced n and x"),
        (into("n UInt64, a String, b String", "count() AS n"), "warning unfilled-column a and b"),
        (into("n UInt64", "count() AS n, 1 AS a, max(at) AS b"), "warning unused-result a and b"),
        (into("n UInt64, kind String DEFAULT ''", "count() AS n, any(kind) AS kinds"), "error unused-result kinds"),
        (into("n UInt64", "count() AS total"), "error unused-result total"),
        (into("n UInt16", "count() AS n"), "warning narrowing-type UInt16"),
        (PEAK + "CREATE MATERIALIZED VIEW v TO up AS SELECT shop, min(qty) AS x FROM sales GROUP BY shop -- rollhouse: ignore unfilled-column\n;" + by_shop("maxSimpleState(x) AS top, uniqMergeState(u) AS u", AGGREGATING, "FROM up GROUP BY shop"), "error merged-another-way min(qty)"),
    ],
)  # fmt: skip
def test_one_cause_gives_one_finding(findings, sql, expected):
    [finding] = findings(sql)
    severity, rule, words = expected.split(" ", 2)
    assert (finding.severity, finding.rule, words in finding.message) == (severity, rule, True)


def test_every_rule_has_a_case_and_a_line_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/reference/rules.md").read_text()
    migrations = (Path(__file__).parents[1] / "project/test_migrations.py").read_text()
    of_migrations = {rule for rule in RULES if rule in migrations}
    assert {rule for rule, _ in CASES} | {SCOPED} | of_migrations == set(RULES) == {rule for rule in RULES if f"`{rule}`" in manual}


def test_a_comment_silences_one_rule_on_one_statement(findings):
    wrong = "avg(qty) AS x"
    sql = f"""
        -- rollhouse: ignore not-additive
        {by_shop(wrong, name="a")}
        {by_shop(wrong, name="b")} -- Rollhouse: IGNORE zero-rows-vanish, not-additiv
        {by_shop(wrong, name="c")}"""
    assert [(finding.line, finding.rule) for finding in findings(sql)] == [
        (3, "zero-rows-vanish"),
        (4, "not-additive"),
        (4, "unknown-rule"),
        (5, "not-additive"),
        (5, "zero-rows-vanish"),
    ]
