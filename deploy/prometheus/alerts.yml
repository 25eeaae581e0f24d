# Alert rules for keepwire. docs/monitoring.md says what to do about each.
groups:
  - name: keepwire
    rules:
      - alert: KeepwireDown
        expr: up{job=~".*keepwire.*"} == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped: it is down, or refuses the token"

      # Service discovery forgets a target that has gone, and the rule above is then silent.
      - alert: KeepwireAbsent
        expr: absent(up{job=~".*keepwire.*"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No job with keepwire in its name has a target"

      - alert: KeepwireNotReady
        expr: keepwire_ready == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} takes no traffic; is Redis away?"

      - alert: KeepwireStoreDown
        expr: keepwire_store_up == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot use the tenant store"

      - alert: KeepwireWorkerDown
        expr: keepwire_worker_up == 0
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} does not answer"

      - alert: KeepwireOutboxesFilling
        expr: |
          histogram_quantile(0.99, sum by (instance, worker, le) (rate(keepwire_outbox_fill_ratio_bucket[5m]))) > 0.7
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "p99 outbox fill of {{ $labels.worker }} on {{ $labels.instance }} is above 70%"

      - alert: KeepwireRestarted
        expr: increase(keepwire_restarts_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.process }} on {{ $labels.instance }} was restarted after a crash or a hang"

      - alert: KeepwireMemoryLow
        expr: keepwire_memory_headroom_bytes / keepwire_memory_limit_bytes < 0.1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has under 10% of its memory left"

      - alert: KeepwireDiskLow
        expr: keepwire_disk_free_bytes / keepwire_disk_size_bytes < 0.1 and keepwire_disk_free_bytes < 10 * 2^30
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has under 10% of its disk left"

      - alert: KeepwireBackupOverdue
        expr: time() - keepwire_backup_timestamp_seconds > 36 * 3600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has had no backup for 36 hours"

      - alert: KeepwireBackupFailing
        expr: keepwire_backup_failing == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The last backup of {{ $labels.instance }} failed"

      - alert: KeepwireTablesNearlyFull
        expr: keepwire_budget_used_bytes{part="tables"} / keepwire_budget_limit_bytes{part="tables"} > 0.8
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} has used 80% of its memory for connections and channels"

      - alert: KeepwireCoreBusy
        expr: sum by (instance, worker) (rate(keepwire_tenant_busy_seconds_total[5m])) > 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} is busy over 80% of the time"

      - alert: KeepwireTenantShed
        expr: avg_over_time(keepwire_tenant_shedding{tenant=~"(account|app):.*"}[5m]) > 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.worker }} on {{ $labels.instance }} is shedding work of {{ $labels.tenant }}"

      - alert: KeepwireRefusing
        expr: sum by (instance, cause) (rate(keepwire_worker_refusals_total[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refuses more than one request a second: {{ $labels.cause }}"

      - alert: KeepwireAppRefused
        expr: sum by (app_id, cause) (rate(keepwire_refusals_total[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "App {{ $labels.app_id }} is refused more than once a second: {{ $labels.cause }}"

      # Renewal is due with a third of the lifetime left, so these suit six days as well as ninety.
      - alert: KeepwireCertificateExpiring
        expr: |
          max by (instance, file) (
            keepwire_certificate_expiry_timestamp_seconds - time() < 21 * 86400
            unless keepwire_certificate_expiry_timestamp_seconds - time() > keepwire_certificate_lifetime_seconds / 4
          )
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} should have been renewed by now"

      - alert: KeepwireCertificateAboutToExpire
        expr: |
          max by (instance, file) (
            keepwire_certificate_expiry_timestamp_seconds - time() < 7 * 86400
            unless keepwire_certificate_expiry_timestamp_seconds - time() > keepwire_certificate_lifetime_seconds / 8
          )
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} is about to expire, or has"

      - alert: KeepwireCertificateOrderFailing
        expr: max by (instance) (keepwire_acme_failing) == 1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} cannot get a certificate; `keepwire status` says why"

      - alert: KeepwireCertificateRefused
        expr: max by (instance) (keepwire_certificate_refused) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} refuses a changed certificate file, and serves the old one"
