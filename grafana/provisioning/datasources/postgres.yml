apiVersion: 1
datasources:
  - name: flowsieve store
    uid: flowsieve-postgres # the Security dashboard names this
    type: grafana-postgresql-datasource
    access: proxy
    url: postgres:5432
    user: grafana # created by grafana/read-only-role.sql
    jsonData:
      database: flowsieve
      sslmode: disable # the connection stays in the Compose network
      postgresVersion: 1500
      maxOpenConns: 5
      maxIdleConns: 2
      maxIdleConnsAuto: false
    secureJsonData:
      password: $__file{/secrets/grafana/password}
