"""The Grafana dashboards, as code. `flowsieve dashboards write grafana/dashboards` makes the provisioned copies."""
