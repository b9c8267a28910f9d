groups:
  - name: rollhouse
    rules:
      - alert: RollhouseDown
        expr: up{job="rollhouse"} == 0
        for: 2m
        labels: { severity: page }
        annotations: { summary: "Rollhouse does not answer" }
      - alert: RollhouseTableDiffers
        expr: rollhouse_table_differs == 1
        labels: { severity: page }
        annotations: { summary: "{{ $labels.table }} differs from its rows; run `rollhouse verify`" }
      - alert: RollhouseSourceStopped
        expr: rollhouse_source_up == 0
        for: 5m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.source }} is paused or failing; run `rollhouse status`" }
      - alert: RollhouseBehind
        expr: max by (source) (rollhouse_lag_seconds) > 300
        for: 5m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.source }} is {{ $value | humanizeDuration }} behind" }
      - alert: RollhouseSilent
        expr: rollhouse_source_silent == 1
        for: 1m
        labels: { severity: page }
        annotations: { summary: "{{ $labels.source }} has had no event for longer than its `max_silence`" }
      - alert: RollhouseLowDisk
        expr: rollhouse_disk_low == 1
        for: 5m
        labels: { severity: page }
        annotations: { summary: "The disk {{ $labels.disk }} is nearly full" }
      - alert: RollhouseRejectsEvents
        expr: increase(rollhouse_events_total{outcome="rejected"}[15m]) > 0
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.source }} has new dead letters; run `rollhouse dead-letters`" }
      - alert: RollhouseNotVerified
        expr: time() - max(rollhouse_table_verified_timestamp_seconds) > 86400
        labels: { severity: ticket }
        annotations: { summary: "Nothing has been verified for a day; set `verify_every`" }
      - alert: RollhouseStale
        expr: rollhouse_table_stale == 1
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "{{ $labels.table }} is stale; run `rollhouse verify --repair`" }
      - alert: RollhouseNotBackedUp
        expr: time() - rollhouse_last_backup_timestamp_seconds > 2 * 86400
        labels: { severity: ticket }
        annotations: { summary: "The last backup is {{ $value | humanizeDuration }} old" }
      - alert: RollhouseNeedsAttention
        expr: rollhouse_problem{kind!~"lag|silence|dead_letters|differing|stale|low_disk|drift"} unless on (instance, subject) label_replace(rollhouse_source_up, "subject", "$1", "source", "(.*)")
        for: 15m
        labels: { severity: ticket }
        annotations: { summary: "A problem of the kind {{ $labels.kind }} lasts; run `rollhouse status`" }
      - alert: RollhouseDrift
        expr: rollhouse_drift_objects > 0
        for: 1h
        labels: { severity: ticket }
        annotations: { summary: "The warehouse differs from the files; run `rollhouse plan`" }
