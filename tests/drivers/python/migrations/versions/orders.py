"""A migration with steps inside a transaction, and steps that must be outside one."""

import sqlalchemy as sa
from alembic import op

revision = "orders"
down_revision = None


def upgrade():
    op.create_table("orders", sa.Column("id", sa.Integer, primary_key=True))
    op.execute("CREATE TYPE order_state AS ENUM ('new')")
    op.execute("ALTER TABLE orders ADD state order_state")
    with op.get_context().autocommit_block():
        op.execute("SET statement_timeout = 0")
        op.execute("ALTER TYPE order_state ADD VALUE 'sent'")
        op.create_index("orders_by_state", "orders", ["state"], postgresql_concurrently=True)
    op.execute("INSERT INTO orders (state) VALUES ('sent')")


def downgrade():
    op.drop_table("orders")
    op.execute("DROP TYPE order_state")
