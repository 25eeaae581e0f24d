"""Takes in tenants' metrics, logs and traces, and lets them read those back. See docs/intake.md."""
