-- Creates the store's database and its owner, which is not a superuser. It can be run again.
-- Run it with psql as a superuser, with the variable `password` set. flowsieve creates the tables itself.
SELECT 'CREATE ROLE flowsieve' WHERE NOT EXISTS (SELECT FROM pg_roles WHERE rolname = 'flowsieve') \gexec
ALTER ROLE flowsieve LOGIN PASSWORD :'password';
SELECT 'CREATE DATABASE flowsieve OWNER flowsieve'
WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = 'flowsieve') \gexec
