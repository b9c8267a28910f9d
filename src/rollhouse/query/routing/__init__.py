"""Choose the cheapest tables that give the same answer as the raw rows.

A query passes through the modules in this order:

- `from_request` turns a dataset request into an `AggregateQuery`, and `from_sql` a SELECT.
- `rollups` knows the tables' state, and keeps the routes.
- `candidates` says what each table contains, `matching` how it would answer, and `coverage` for which time.
- `router` divides the time among the tables.
- `build_sql` writes the SQL that reads them.
"""
