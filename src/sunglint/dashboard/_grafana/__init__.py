"""Files for Prometheus and Grafana, worked out from the definitions of the metrics."""
