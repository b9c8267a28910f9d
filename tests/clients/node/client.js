// Writes and reads through @clickhouse/client, and prints what it saw as JSON.
import { createClient } from "@clickhouse/client";

const [url, password] = process.argv.slice(2);
const client = createClient({ url, password, compression: { request: true, response: true } });
const order = (id) => ({ id, at: "2026-03-01 10:00:00", country: "DE", amount: "1.25", tags: ["a"] });
const rows = async (query, more) => (await client.query({ query, format: "JSONEachRow", ...more })).json();

const seen = { ping: (await client.ping()).success };
const inserted = await client.insert({ table: "orders", format: "JSONEachRow", values: [order(1), order(-1)] });
seen.written = inserted.summary.written_rows;
await client.insert({ table: "orders", values: [Object.values(order(2))] });
await client.insert({ table: "orders", columns: ["id", "at", "amount"], values: [[3, "2026-03-01 11:00:00", 2.5]] });
seen.totals = await rows("SELECT country, sum(total) AS total FROM totals WHERE n >= {least:UInt8} GROUP BY 1 ORDER BY 1", {
  query_params: { least: 1 },
});

seen.streamed = 0;
for await (const piece of (await client.query({ query: "SELECT * FROM numbers(500000)", format: "CSV" })).stream()) {
  seen.streamed += piece.length;
}
seen.refusal = await rows("SELECT * FROM nothing").catch((error) => [error.code, error.type]);
seen.late = await rows("SELECT throwIf(number = 900000) FROM numbers(1000000)").then(
  () => "no error",
  () => "error",
);
await client.close();
console.log(JSON.stringify(seen));
