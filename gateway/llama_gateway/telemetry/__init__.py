"""Metrics, logs, traces and the status page. They are given records and snapshots."""
