"""The console process: the dashboard, the admin API, /stats and /metrics."""
