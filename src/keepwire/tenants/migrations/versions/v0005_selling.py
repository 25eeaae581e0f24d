"""Invitations, the operator's webhooks, the API's idempotency keys, and an id for the store."""

import secrets

from alembic import op
from sqlalchemy import Boolean, Column, Double, Integer, LargeBinary, Text, column, table

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("state", Column("store_id", Text))
    op.execute(table("state", column("store_id")).update().values(store_id=secrets.token_hex(4)))
    op.create_table(
        "invitations",
        Column("account", Text, primary_key=True),
        Column("digest", Text, nullable=False),
        Column("stamp", Text),
        Column("expires", Double, nullable=False),
    )
    op.create_table(
        "operator_webhooks",
        Column("id", Text, primary_key=True),
        Column("created", Double, nullable=False),
        Column("owner", Text, nullable=False),
        Column("event", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("attempts", Integer, nullable=False),
        Column("answer", Text),
        Column("due", Double),
        Column("retry_until", Double, nullable=False),
        Column("keep_until", Double, nullable=False),
    )
    op.create_index("ix_operator_webhooks_due", "operator_webhooks", ["due"])
    op.create_index("ix_operator_webhooks_owner", "operator_webhooks", ["owner", "created"])
    op.create_table(
        "idempotency_keys",
        Column("id", Text, primary_key=True),
        Column("owner", Text, nullable=False),
        Column("created", Double, nullable=False),
        Column("size", Integer, nullable=False),
        Column("request", Text, nullable=False),
        Column("attempt", Text, nullable=False),
        Column("applied", Boolean, nullable=False),
        Column("answer", LargeBinary),
    )
    op.create_index("ix_idempotency_keys_owner", "idempotency_keys", ["owner", "created", "size"])
    op.create_index("ix_idempotency_keys_created", "idempotency_keys", ["created"])
