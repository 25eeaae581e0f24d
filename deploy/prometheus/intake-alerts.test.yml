# promtool test rules intake-alerts.test.yml
rule_files: [intake-alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'keepwire_intake_up{instance="a"}', values: 1x4 0x30 }
    alert_rule_test:
      - { alertname: KeepwireIntakeDown, eval_time: 4m }
      - alertname: KeepwireIntakeDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { instance: a, severity: critical }
            exp_annotations: { summary: "The intake on a does not answer" }

  - interval: 1m
    input_series:
      - { series: 'keepwire_intake_backend_up{backend="logs"}', values: 1x4 0x30 }
    alert_rule_test:
      - { alertname: KeepwireBackendDown, eval_time: 4m }
      - alertname: KeepwireBackendDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: { backend: logs, severity: critical }
            exp_annotations: { summary: "The logs back end does not answer" }

  - interval: 1m
    input_series:
      - { series: 'keepwire_intake_backend_restarts_total{backend="logs"}', values: 0x20 1x14 }
    alert_rule_test:
      - { alertname: KeepwireBackendRestarted, eval_time: 4m }
      - alertname: KeepwireBackendRestarted
        eval_time: 30m
        exp_alerts:
          - exp_labels: { backend: logs, severity: warning }
            exp_annotations: { summary: "The logs back end has restarted" }

  - interval: 1m
    input_series:
      - { series: 'keepwire_intake_backend_memory_bytes{backend="logs"}', values: 80x4 90x30 }
      - { series: 'keepwire_intake_backend_memory_limit_bytes{backend="logs"}', values: 100x35 }
    alert_rule_test:
      - { alertname: KeepwireBackendMemoryHigh, eval_time: 4m }
      - alertname: KeepwireBackendMemoryHigh
        eval_time: 30m
        exp_alerts:
          - exp_labels: { backend: logs, severity: warning }
            exp_annotations: { summary: "The logs back end uses over 85% of its memory" }

  - interval: 1m
    input_series:
      - { series: 'keepwire_intake_refused_bytes_total{app_id="1", cause="rate"}', values: 0+9000000x35 }
      - { series: 'keepwire_intake_refused_bytes_total{app_id="2", cause="rate"}', values: 0+90000x35 }
    alert_rule_test:
      - { alertname: KeepwireRetryStorm, eval_time: 4m }
      - alertname: KeepwireRetryStorm
        eval_time: 30m
        exp_alerts:
          - exp_labels: { app_id: "1", cause: rate, severity: warning }
            exp_annotations: { summary: "App 1 sends over 100 KB a second that is refused: rate" }

  - interval: 1m
    input_series:
      - { series: 'keepwire_intake_active_series{app_id="1"}', values: 80x4 95x30 }
      - { series: 'keepwire_intake_max_series{app_id="1"}', values: 100x35 }
    alert_rule_test:
      - { alertname: KeepwireSeriesBudgetNearlyFull, eval_time: 4m }
      - alertname: KeepwireSeriesBudgetNearlyFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: { app_id: "1", severity: warning }
            exp_annotations: { summary: "App 1 uses over 90% of its active series" }

  - interval: 1m
    input_series:
      - { series: 'keepwire_intake_new_series_today{app_id="1"}', values: 80x4 95x30 }
      - { series: 'keepwire_intake_max_new_series{app_id="1"}', values: 100x35 }
    alert_rule_test:
      - { alertname: KeepwireSeriesChurning, eval_time: 4m }
      - alertname: KeepwireSeriesChurning
        eval_time: 30m
        exp_alerts:
          - exp_labels: { app_id: "1", severity: warning }
            exp_annotations: { summary: "App 1 has used over 90% of today's new series" }

  - interval: 1m
    input_series:
      - { series: 'keepwire_intake_left_out_total{app_id="1", cause="max_series"}', values: 0+5x35 }
      - { series: 'keepwire_intake_left_out_total{app_id="1", cause="drop_rule"}', values: 0+5x35 }
    alert_rule_test:
      - { alertname: KeepwireTelemetryLeftOut, eval_time: 4m }
      - alertname: KeepwireTelemetryLeftOut
        eval_time: 30m
        exp_alerts:
          - exp_labels: { app_id: "1", cause: max_series, severity: warning }
            exp_annotations: { summary: "Some of app 1's telemetry is left out: max_series" }

  - interval: 1m
    input_series:
      - { series: 'keepwire_intake_active_streams{app_id="1"}', values: 95x30 }
      - { series: 'keepwire_intake_max_streams{app_id="1"}', values: 100x30 }
      - { series: 'keepwire_intake_active_streams{app_id="2"}', values: 50x30 }
      - { series: 'keepwire_intake_max_streams{app_id="2"}', values: 100x30 }
      - { series: 'keepwire_intake_tables_bytes{instance="a"}', values: 46x30 }
      - { series: 'keepwire_intake_tables_limit_bytes{instance="a"}', values: 100x30 }
      # The second agent has only moved to another node.
      - { series: 'keepwire_intake_token_due_timestamp_seconds{app_id="1", token="a", name="db1"}', values: 600x30 }
      - { series: 'keepwire_intake_token_due_timestamp_seconds{app_id="1", token="b", name="db2", instance="a"}', values: 600x30 }
      - { series: 'keepwire_intake_token_due_timestamp_seconds{app_id="1", token="b", name="db2", instance="b"}', values: 600+60x30 }
      - { series: 'keepwire_intake_token_refusals{app_id="1", token="a", name="db1"}', values: 12x30 }
      - { series: 'keepwire_intake_token_refusals{app_id="1", token="b", name="db2"}', values: 60x30 }
    alert_rule_test:
      - eval_time: 20m
        alertname: KeepwireStreamBudgetNearlyFull
        exp_alerts:
          - exp_labels: { app_id: "1", severity: warning }
            exp_annotations: { summary: "App 1 uses over 90% of its active log streams" }
      - eval_time: 20m
        alertname: KeepwireIntakeTablesFilling
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations: { summary: "The intake on a may soon lack memory for its largest account's new series" }
      - eval_time: 10m
        alertname: KeepwireAgentQuiet
      - eval_time: 20m
        alertname: KeepwireAgentQuiet
        exp_alerts:
          - exp_labels: { app_id: "1", token: a, name: db1, severity: warning }
            exp_annotations: { summary: "App 1's agent db1 has gone quiet" }
      - eval_time: 20m
        alertname: KeepwireAgentStorming
        exp_alerts:
          - exp_labels: { app_id: "1", token: b, name: db2, severity: warning }
            exp_annotations: { summary: "App 1's agent db2 is refused 30 times a minute or more" }
