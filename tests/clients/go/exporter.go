package main

import (
	"context"
	"time"

	"github.com/open-telemetry/opentelemetry-collector-contrib/exporter/clickhouseexporter"
	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/config/configopaque"
	"go.opentelemetry.io/collector/config/configoptional"
	"go.opentelemetry.io/collector/exporter/exporterhelper"
	"go.opentelemetry.io/collector/exporter/exportertest"
	"go.opentelemetry.io/collector/pdata/pcommon"
	"go.opentelemetry.io/collector/pdata/plog"
	"go.opentelemetry.io/collector/pdata/pmetric"
	"go.opentelemetry.io/collector/pdata/ptrace"
)

// useExporter sends three each of logs, spans and sums. The exporter has its defaults, but no queue and no retries,
// which would hide an error.
func useExporter(address, password string) {
	ctx, factory := context.Background(), clickhouseexporter.NewFactory()
	config := factory.CreateDefaultConfig().(*clickhouseexporter.Config)
	config.Endpoint, config.Username, config.Password = "http://"+address, "default", configopaque.String(password)
	config.QueueSettings = configoptional.None[exporterhelper.QueueBatchConfig]()
	config.BackOffConfig.Enabled = false
	config.TimeoutSettings.Timeout = time.Minute
	check(config.Validate())
	settings := exportertest.NewNopSettings(factory.Type())

	at := pcommon.NewTimestampFromTime(time.Date(2026, 3, 1, 10, 0, 0, 123456789, time.UTC))
	logs, traces, metrics := plog.NewLogs(), ptrace.NewTraces(), pmetric.NewMetrics()
	for n := range 3 {
		resource := logs.ResourceLogs().AppendEmpty()
		resource.Resource().Attributes().PutStr("service.name", "shop")
		record := resource.ScopeLogs().AppendEmpty().LogRecords().AppendEmpty()
		record.SetTimestamp(at)
		record.Attributes().PutInt("n", int64(n))

		span := traces.ResourceSpans().AppendEmpty().ScopeSpans().AppendEmpty().Spans().AppendEmpty()
		span.SetTraceID(pcommon.TraceID{1})
		span.SetStartTimestamp(at)
		span.SetEndTimestamp(at + 1000)
		span.Events().AppendEmpty().SetName("paid")

		metric := metrics.ResourceMetrics().AppendEmpty().ScopeMetrics().AppendEmpty().Metrics().AppendEmpty()
		point := metric.SetEmptySum().DataPoints().AppendEmpty()
		point.SetTimestamp(at)
		point.SetDoubleValue(float64(n) + 0.5)
	}
	forLogs := started(must(factory.CreateLogs(ctx, settings, config)))
	forTraces := started(must(factory.CreateTraces(ctx, settings, config)))
	forMetrics := started(must(factory.CreateMetrics(ctx, settings, config)))
	check(forLogs.ConsumeLogs(ctx, logs))
	check(forTraces.ConsumeTraces(ctx, traces))
	check(forMetrics.ConsumeMetrics(ctx, metrics))
}

func started[T component.Component](exporter T) T {
	check(exporter.Start(context.Background(), componenttest.NewNopHost()))
	return exporter
}
