"""Alembic's entry point. The caller passes a connection that already holds the schema lock."""

from alembic import context

from tilefwk.storage.tables import VERSION_TABLE, metadata

context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=metadata,
    version_table=VERSION_TABLE,
)
context.run_migrations()
