"""The process that was started, and whose PID never changes. It uses only the standard library."""
