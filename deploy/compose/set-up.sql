-- Creates the store's database, and leaves psql ready for grafana/read-only-role.sql. Reading the passwords here keeps
-- them off the command line.
\set password `cat "$STORE_PASSWORD_FILE"`
\include_relative create-database.sql
\connect flowsieve
\set password `cat "$GRAFANA_PASSWORD_FILE"`
