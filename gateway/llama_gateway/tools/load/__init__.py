"""Put load on a server and report what callers saw. `tune` and the benchmarks build on it."""
