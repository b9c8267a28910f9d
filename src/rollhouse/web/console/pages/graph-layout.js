// Places the tables of a pipeline in columns and rows.

const LANE = 0.2;
const LOWEST = 2; // A table stays this near to the first one below it, so that both are in sight.

// Returns the `column` and `row` of each node by its name. A node is one column to the right of its furthest input, and
// each leaf has a row of its own. An edge that skips a column gets a row too, or it would seem to start at a node that it passes.
export function layOut({ nodes, edges }) {
  const [into, from] = [Map.groupBy(edges, (edge) => edge.destination), Map.groupBy(edges, (edge) => edge.source)];
  const columns = new Map();
  const columnOf = (name) => {
    if (!columns.has(name)) {
      columns.set(name, 0); // A lookup may lead back here.
      columns.set(name, Math.max(-1, ...(into.get(name) ?? []).map((edge) => columnOf(edge.source))) + 1);
    }
    return columns.get(name);
  };
  const places = new Map();
  let rows = 0;
  const place = (name) => {
    places.set(name, null);
    const own = from.get(name) ?? [];
    const near = own.filter((edge) => columnOf(edge.destination) === columnOf(name) + 1);
    const below = near.flatMap((edge) => (places.has(edge.destination) ? [] : [place(edge.destination)]));
    const row = below.length ? Math.min((below[0] + below.at(-1)) / 2, below[0] + LOWEST) : rows++;
    for (const edge of own.filter((each) => !near.includes(each))) {
      places.set(edge, { row: rows });
      rows += LANE;
    }
    places.set(name, { column: columnOf(name), row });
    return row;
  };
  const feeds = (name) => (from.get(name) ?? []).some((edge) => !edge.is_lookup);
  const order = nodes.map((node) => node.name).sort((a, b) => columnOf(a) - columnOf(b) || feeds(b) - feeds(a));
  for (const name of order) if (!places.has(name)) place(name);
  return { places, rows };
}
