"""Install the Grafana dashboards, or write them as files."""
