# Alert rules for keepwire's telemetry intake. docs/intake.md says what to do about each.
groups:
  - name: keepwire-intake
    rules:
      - alert: KeepwireIntakeDown
        expr: keepwire_intake_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The intake on {{ $labels.instance }} does not answer"

      - alert: KeepwireBackendDown
        expr: keepwire_intake_backend_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The {{ $labels.backend }} back end does not answer"

      - alert: KeepwireBackendRestarted
        expr: increase(keepwire_intake_backend_restarts_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.backend }} back end has restarted"

      - alert: KeepwireBackendMemoryHigh
        expr: keepwire_intake_backend_memory_bytes / keepwire_intake_backend_memory_limit_bytes > 0.85
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.backend }} back end uses over 85% of its memory"

      - alert: KeepwireRetryStorm
        expr: sum by (app_id, cause) (rate(keepwire_intake_refused_bytes_total[5m])) > 100 * 1024
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "App {{ or $labels.app_id \"(no valid token)\" }} sends over 100 KB a second that is refused: {{ $labels.cause }}"

      - alert: KeepwireSeriesBudgetNearlyFull
        expr: max by (app_id) (keepwire_intake_active_series / keepwire_intake_max_series) > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "App {{ $labels.app_id }} uses over 90% of its active series"

      - alert: KeepwireSeriesChurning
        expr: max by (app_id) (keepwire_intake_new_series_today / keepwire_intake_max_new_series) > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "App {{ $labels.app_id }} has used over 90% of today's new series"

      - alert: KeepwireStreamBudgetNearlyFull
        expr: max by (app_id) (keepwire_intake_active_streams / (keepwire_intake_max_streams > 0)) > 0.9
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "App {{ $labels.app_id }} uses over 90% of its active log streams"

      - alert: KeepwireIntakeTablesFilling
        expr: keepwire_intake_tables_bytes / keepwire_intake_tables_limit_bytes > 0.45
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The intake on {{ $labels.instance }} may soon lack memory for its largest account's new series"

      - alert: KeepwireAgentQuiet
        expr: max by (app_id, token, name) (keepwire_intake_token_due_timestamp_seconds) < time()
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "App {{ $labels.app_id }}'s agent {{ $labels.name }} has gone quiet"

      - alert: KeepwireAgentStorming
        expr: max by (app_id, token, name) (keepwire_intake_token_refusals) >= 30
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "App {{ $labels.app_id }}'s agent {{ $labels.name }} is refused 30 times a minute or more"

      - alert: KeepwireTelemetryLeftOut
        expr: sum by (app_id, cause) (rate(keepwire_intake_left_out_total{cause!="drop_rule"}[5m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Some of app {{ $labels.app_id }}'s telemetry is left out: {{ $labels.cause }}"
