"""Metrics and logs. They are given finished records and snapshots, never live objects."""
