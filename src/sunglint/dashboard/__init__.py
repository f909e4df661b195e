"""The dashboard's pages and their JSON API, and the export for Grafana. It has no Python API."""
