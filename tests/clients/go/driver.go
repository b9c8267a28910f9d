package main

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/ClickHouse/clickhouse-go/v2"
	"github.com/shopspring/decimal"
)

// useDriver inserts two orders with each kind of compression. It then prints the rows of each query among its
// arguments, which it sends as Grafana's plug-in does: through database/sql, with a deadline.
func useDriver(address, password string) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()
	options := func(method clickhouse.CompressionMethod) *clickhouse.Options {
		return &clickhouse.Options{
			Protocol:    clickhouse.HTTP,
			Addr:        []string{address},
			Auth:        clickhouse.Auth{Username: "default", Password: password},
			Compression: &clickhouse.Compression{Method: method, Level: 3},
		}
	}
	at := time.Date(2026, 3, 1, 10, 0, 0, 0, time.UTC)
	for n, method := range []clickhouse.CompressionMethod{
		clickhouse.CompressionNone, clickhouse.CompressionLZ4, clickhouse.CompressionZSTD,
		clickhouse.CompressionGZIP, clickhouse.CompressionDeflate, clickhouse.CompressionBrotli,
	} {
		conn := must(clickhouse.Open(options(method)))
		check(conn.Ping(ctx))
		batch := must(conn.PrepareBatch(ctx, "INSERT INTO orders"))
		check(batch.Append(uint64(2*n), at, "DE", decimal.New(125, -2), []string{"a"}))
		check(batch.Send())
		check(conn.Exec(ctx, "INSERT INTO orders VALUES (?, ?, ?, ?, ?)", 2*n+1, at.Add(time.Hour), "FR", 2.5, []string{}))
		var count uint64
		check(conn.QueryRow(ctx, "SELECT count() FROM orders WHERE id <= {last:UInt64}", clickhouse.Named("last", "99")).Scan(&count))
		var refusal *clickhouse.Exception
		errors.As(conn.Exec(ctx, "SELECT * FROM nothing"), &refusal)
		late := must(conn.Query(ctx, "SELECT number, throwIf(number = 900000) FROM numbers(1000000)"))
		for late.Next() {
		}
		fmt.Println(method, count, refusal.Code, late.Err() != nil)
	}
	database := clickhouse.OpenDB(options(clickhouse.CompressionLZ4))
	for _, query := range os.Args[4:] {
		printRows(must(database.QueryContext(clickhouse.Context(ctx), query)))
	}
}

func printRows(rows *sql.Rows) {
	values := make([]any, len(must(rows.Columns())))
	places := make([]any, len(values))
	for n := range values {
		places[n] = &values[n]
	}
	for rows.Next() {
		check(rows.Scan(places...))
		fmt.Print(values)
	}
	check(rows.Err())
	fmt.Println()
}
