# promtool test rules alerts.test.yml. In each case one series must fire, and one beside it must not.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a server that is down fires, and another job's does not
    interval: 1m
    input_series:
      - { series: 'up{job="keepwire",instance="a"}', values: 1 0 0 0 }
      - { series: 'up{job="node",instance="b"}', values: 1 0 0 0 }
    alert_rule_test:
      - eval_time: 3m
        alertname: KeepwireDown
        exp_alerts:
          - exp_labels: { severity: critical, job: keepwire, instance: a }
            exp_annotations: { summary: "a cannot be scraped: it is down, or refuses the token" }

  - name: a target that discovery has dropped fires
    interval: 1m
    input_series:
      - { series: 'up{job="keepwire",instance="a"}', values: 1 stale }
      - { series: 'up{job="node",instance="b"}', values: 1x9 }
    alert_rule_test:
      - eval_time: 8m
        alertname: KeepwireAbsent
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "No job with keepwire in its name has a target" }

  - name: a worker that stays unready fires, and one that drains does not
    interval: 1m
    input_series:
      - { series: 'keepwire_ready{instance="a",worker="worker-0"}', values: 0x4 }
      - { series: 'keepwire_ready{instance="b",worker="worker-0"}', values: 1 1 1 0 0 }
    alert_rule_test:
      - eval_time: 4m
        alertname: KeepwireNotReady
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, worker: worker-0 }
            exp_annotations: { summary: "worker-0 on a takes no traffic; is Redis away?" }

  - name: a store that stays down fires
    interval: 1m
    input_series:
      - { series: 'keepwire_store_up{instance="a"}', values: 0x6 }
      - { series: 'keepwire_store_up{instance="b"}', values: 1x6 }
    alert_rule_test:
      - eval_time: 6m
        alertname: KeepwireStoreDown
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a cannot use the tenant store" }

  - name: a twentieth of a small disk fires, and of a large one does not
    interval: 1m
    input_series:
      - { series: 'keepwire_disk_free_bytes{instance="a"}', values: 1e9x6 }
      - { series: 'keepwire_disk_size_bytes{instance="a"}', values: 2e10x6 }
      - { series: 'keepwire_disk_free_bytes{instance="b"}', values: 1e11x6 }
      - { series: 'keepwire_disk_size_bytes{instance="b"}', values: 2e12x6 }
    alert_rule_test:
      - eval_time: 6m
        alertname: KeepwireDiskLow
        exp_alerts:
          - exp_labels: { severity: critical, instance: a }
            exp_annotations: { summary: "a has under 10% of its disk left" }

  - name: a backup of two days ago fires, and yesterday's does not
    interval: 1m
    input_series:
      - { series: 'keepwire_backup_timestamp_seconds{instance="a"}', values: -172800x6 }
      - { series: 'keepwire_backup_timestamp_seconds{instance="b"}', values: -86400x6 }
    alert_rule_test:
      - eval_time: 6m
        alertname: KeepwireBackupOverdue
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a has had no backup for 36 hours" }

  - name: a backup that failed fires
    interval: 1m
    input_series:
      - { series: 'keepwire_backup_failing{instance="a"}', values: 1x6 }
      - { series: 'keepwire_backup_failing{instance="b"}', values: 0x6 }
    alert_rule_test:
      - eval_time: 6m
        alertname: KeepwireBackupFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "The last backup of a failed" }

  - name: a worker that stays silent fires, and one that misses a scrape does not
    interval: 1m
    input_series:
      - { series: 'keepwire_worker_up{instance="a",worker="worker-0"}', values: 1 1 0 0 0 }
      - { series: 'keepwire_worker_up{instance="a",worker="worker-1"}', values: 1 1 1 1 0 }
    alert_rule_test:
      - eval_time: 4m
        alertname: KeepwireWorkerDown
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, worker: worker-0 }
            exp_annotations: { summary: worker-0 on a does not answer }

  - name: two outboxes in a hundred above 70% fire, and one in a thousand does not
    interval: 1m
    input_series:
      - { series: 'keepwire_outbox_fill_ratio_bucket{instance="a",worker="worker-0",le="0.7"}', values: 0+980x15 }
      - { series: 'keepwire_outbox_fill_ratio_bucket{instance="a",worker="worker-0",le="1.0"}', values: 0+1000x15 }
      - { series: 'keepwire_outbox_fill_ratio_bucket{instance="a",worker="worker-0",le="+Inf"}', values: 0+1000x15 }
      - { series: 'keepwire_outbox_fill_ratio_bucket{instance="b",worker="worker-0",le="0.7"}', values: 0+999x15 }
      - { series: 'keepwire_outbox_fill_ratio_bucket{instance="b",worker="worker-0",le="1.0"}', values: 0+1000x15 }
      - { series: 'keepwire_outbox_fill_ratio_bucket{instance="b",worker="worker-0",le="+Inf"}', values: 0+1000x15 }
    alert_rule_test:
      - eval_time: 12m
        alertname: KeepwireOutboxesFilling
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, worker: worker-0 }
            exp_annotations: { summary: p99 outbox fill of worker-0 on a is above 70% }

  - name: a new restart fires, and old ones do not
    interval: 1m
    input_series:
      - { series: 'keepwire_restarts_total{instance="a",process="worker-0"}', values: 0x4 1x30 }
      - { series: 'keepwire_restarts_total{instance="a",process="console"}', values: 3x35 }
    alert_rule_test:
      - eval_time: 6m
        alertname: KeepwireRestarted
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, process: worker-0 }
            exp_annotations: { summary: worker-0 on a was restarted after a crash or a hang }
      - eval_time: 30m
        alertname: KeepwireRestarted

  - name: 9% of memory left fires, and 11% does not
    interval: 1m
    input_series:
      - { series: 'keepwire_memory_headroom_bytes{instance="a",source="cgroup2"}', values: 90x10 }
      - { series: 'keepwire_memory_limit_bytes{instance="a",source="cgroup2"}', values: 1000x10 }
      - { series: 'keepwire_memory_headroom_bytes{instance="b",source="host"}', values: 110x10 }
      - { series: 'keepwire_memory_limit_bytes{instance="b",source="host"}', values: 1000x10 }
    alert_rule_test:
      - eval_time: 6m
        alertname: KeepwireMemoryLow
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, source: cgroup2 }
            exp_annotations: { summary: a has under 10% of its memory left }

  - name: tables at 85% fire, and neither tables at 75% nor a full cache do
    interval: 1m
    input_series:
      - { series: 'keepwire_budget_used_bytes{instance="a",worker="worker-0",part="tables"}', values: 85x10 }
      - { series: 'keepwire_budget_limit_bytes{instance="a",worker="worker-0",part="tables"}', values: 100x10 }
      - { series: 'keepwire_budget_used_bytes{instance="b",worker="worker-0",part="tables"}', values: 75x10 }
      - { series: 'keepwire_budget_limit_bytes{instance="b",worker="worker-0",part="tables"}', values: 100x10 }
      - { series: 'keepwire_budget_used_bytes{instance="b",worker="worker-0",part="cache"}', values: 100x10 }
      - { series: 'keepwire_budget_limit_bytes{instance="b",worker="worker-0",part="cache"}', values: 100x10 }
    alert_rule_test:
      - eval_time: 6m
        alertname: KeepwireTablesNearlyFull
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, worker: worker-0, part: tables }
            exp_annotations: { summary: worker-0 on a has used 80% of its memory for connections and channels }

  - name: two tenants that fill one core fire, and the same two on a core each do not
    interval: 1m
    input_series:
      - { series: 'keepwire_tenant_busy_seconds_total{instance="a",worker="worker-0",tenant="app:7"}', values: 0+27x20 }
      - { series: 'keepwire_tenant_busy_seconds_total{instance="a",worker="worker-0",tenant="app:8"}', values: 0+27x20 }
      - { series: 'keepwire_tenant_busy_seconds_total{instance="b",worker="worker-0",tenant="app:7"}', values: 0+27x20 }
      - { series: 'keepwire_tenant_busy_seconds_total{instance="b",worker="worker-1",tenant="app:8"}', values: 0+27x20 }
    alert_rule_test:
      - eval_time: 18m
        alertname: KeepwireCoreBusy
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, worker: worker-0 }
            exp_annotations: { summary: worker-0 on a is busy over 80% of the time }

  - name: a tenant that is shed most of the time fires, and one that was shed once does not
    interval: 1m
    input_series:
      - { series: 'keepwire_tenant_shedding{instance="a",worker="worker-0",tenant="account:acme"}', values: 1x6 0 1x6 }
      - { series: 'keepwire_tenant_shedding{instance="a",worker="worker-0",tenant="app:8"}', values: 0x6 1 0x6 }
    alert_rule_test:
      - eval_time: 10m
        alertname: KeepwireTenantShed
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, worker: worker-0, tenant: "account:acme" }
            exp_annotations: { summary: "worker-0 on a is shedding work of account:acme" }

  - name: steady refusals fire, and a trickle does not
    interval: 1m
    input_series:
      - { series: 'keepwire_worker_refusals_total{instance="a",worker="worker-0",cause="overload"}', values: 0+120x20 }
      - { series: 'keepwire_worker_refusals_total{instance="a",worker="worker-0",cause="unknown_app"}', values: 0+5x20 }
      - { series: 'keepwire_refusals_total{instance="a",app_id="7",cause="message_quota"}', values: 0+120x20 }
      - { series: 'keepwire_refusals_total{instance="a",app_id="8",cause="message_quota"}', values: 0+5x20 }
    alert_rule_test:
      - eval_time: 18m
        alertname: KeepwireRefusing
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, cause: overload }
            exp_annotations: { summary: "a refuses more than one request a second: overload" }
      - eval_time: 18m
        alertname: KeepwireAppRefused
        exp_alerts:
          - exp_labels: { severity: warning, app_id: "7", cause: message_quota }
            exp_annotations: { summary: "App 7 is refused more than once a second: message_quota" }

  - name: expiry is judged by the lifetime, so two days left of six are fine and twenty of ninety are not
    interval: 1m
    input_series:
      - { series: 'keepwire_certificate_expiry_timestamp_seconds{instance="a",file="six"}', values: 172800x15 }
      - { series: 'keepwire_certificate_lifetime_seconds{instance="a",file="six"}', values: 518400x15 }
      - { series: 'keepwire_certificate_expiry_timestamp_seconds{instance="a",file="ninety"}', values: 1728000x15 }
      - { series: 'keepwire_certificate_lifetime_seconds{instance="a",file="ninety"}', values: 7776000x15 }
      - { series: 'keepwire_certificate_expiry_timestamp_seconds{instance="a",file="late"}', values: 43200x15 }
      - { series: 'keepwire_certificate_lifetime_seconds{instance="a",file="late"}', values: 518400x15 }
    alert_rule_test:
      - eval_time: 12m
        alertname: KeepwireCertificateExpiring
        exp_alerts:
          - exp_labels: { severity: warning, instance: a, file: ninety }
            exp_annotations: { summary: ninety on a should have been renewed by now }
          - exp_labels: { severity: warning, instance: a, file: late }
            exp_annotations: { summary: late on a should have been renewed by now }
      - eval_time: 12m
        alertname: KeepwireCertificateAboutToExpire
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, file: late }
            exp_annotations: { summary: "late on a is about to expire, or has" }

  - name: an order that keeps failing and a file that stays bad fire, and those that recover do not
    interval: 1m
    input_series:
      - { series: 'keepwire_acme_failing{instance="a",cause="dns"}', values: 1x8 stale }
      - { series: 'keepwire_acme_failing{instance="a",cause="rate_limit"}', values: _x9 1x10 }
      - { series: 'keepwire_acme_failing{instance="b",cause="authority"}', values: 1 1 stale }
      - { series: 'keepwire_certificate_refused{instance="a",worker="worker-0"}', values: 1x20 }
      - { series: 'keepwire_certificate_refused{instance="b",worker="worker-0"}', values: 1 0x20 }
    alert_rule_test:
      - eval_time: 17m
        alertname: KeepwireCertificateOrderFailing
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a cannot get a certificate; `keepwire status` says why" }
      - eval_time: 17m
        alertname: KeepwireCertificateRefused
        exp_alerts:
          - exp_labels: { severity: warning, instance: a }
            exp_annotations: { summary: "a refuses a changed certificate file, and serves the old one" }
