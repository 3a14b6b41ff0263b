"""Migrates under a session advisory lock, as deployments with several replicas do."""

from alembic import context
from sqlalchemy import text

with context.config.attributes["engine"].connect() as db:
    db.execute(text("SELECT pg_advisory_lock(7)"))
    db.commit()
    context.configure(connection=db)
    with context.begin_transaction():
        context.run_migrations()
    assert db.scalar(text("SELECT pg_advisory_unlock(7)"))
