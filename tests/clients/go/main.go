// Command clients writes and reads through clickhouse-go, or through the OpenTelemetry collector's exporter.
package main

import (
	"fmt"
	"os"
)

func main() {
	map[string]func(address, password string){"driver": useDriver, "exporter": useExporter}[os.Args[1]](os.Args[2], os.Args[3])
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
