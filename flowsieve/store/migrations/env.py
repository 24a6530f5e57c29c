"""The script that Alembic runs, within the transaction of `upgrade_schema`."""

from alembic import context

from flowsieve.store.location import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
