-- Creates the role `grafana`, which may read the views `ranked_hosts` and `open_incidents` and nothing else of the store.
-- Run it in the store's database as an administrator, before or after flowsieve creates the views, and as often as you like:
--
--   psql -d flowsieve -f grafana/read-only-role.sql
--
-- It prompts for the role's password, unless the psql variable `password` is set.
\set ON_ERROR_STOP on

BEGIN;

DO $$
DECLARE
    marker CONSTANT text := 'Reads the views of the flowsieve dashboards';
    view_name text;
BEGIN
    IF to_regrole('grafana') IS NULL THEN
        CREATE ROLE grafana LOGIN NOINHERIT CONNECTION LIMIT 20;
        EXECUTE format('COMMENT ON ROLE grafana IS %L', marker);
    ELSIF shobj_description(to_regrole('grafana'), 'pg_authid') IS DISTINCT FROM marker THEN
        RAISE EXCEPTION 'The role grafana already exists and this script did not create it, so it is unchanged'
            USING HINT = 'Grant SELECT on ranked_hosts and open_incidents to a role of your choice instead.';
    END IF;

    -- If the views do not exist yet, the migration that creates them sees this explicit grant and grants SELECT.
    EXECUTE format('GRANT CONNECT ON DATABASE %I TO grafana', current_database());
    EXECUTE format('GRANT USAGE ON SCHEMA %I TO grafana', current_schema());
    FOREACH view_name IN ARRAY ARRAY['ranked_hosts', 'open_incidents'] LOOP
        IF to_regclass(view_name) IS NOT NULL THEN
            EXECUTE format('GRANT SELECT ON %I TO grafana', view_name);
        END IF;
    END LOOP;
END
$$;

ALTER ROLE grafana SET default_transaction_read_only = on;
ALTER ROLE grafana SET statement_timeout = '10s';

\if :{?password}
    ALTER ROLE grafana PASSWORD :'password';
\else
    \password grafana
\endif

COMMIT;
