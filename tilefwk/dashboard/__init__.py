"""The read-only web view of a store: pages, a JSON API, /healthz and /metrics."""
