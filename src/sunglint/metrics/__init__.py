"""Instruments and their Prometheus endpoint. Internal: see `sunglint.util.metrics`."""
