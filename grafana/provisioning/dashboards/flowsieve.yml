apiVersion: 1
providers:
  - name: flowsieve
    folder: flowsieve
    type: file
    options:
      path: /etc/grafana/dashboards
