CREATE MATERIALIZED VIEW default.by_status_mv TO default.by_status AS
SELECT status, count() AS n, sum(amount) AS revenue FROM default.orders
WHERE if(throwIf(materialize(1), 'rollhouse-final:1: a view reads this table with FINAL, and follows only what Rollhouse writes. The rows may have been stored all the same, so run rollhouse verify --repair'), 0, status != 'draft')
GROUP BY status
