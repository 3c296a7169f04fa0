"""Benchmarks that start their own servers. See README.md."""

from pathlib import Path

RESULTS = Path(__file__).with_name("results")
