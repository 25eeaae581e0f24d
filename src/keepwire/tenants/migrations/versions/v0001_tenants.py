"""Plans, accounts, apps, usage and the log of admin actions."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text

revision = "0001"
down_revision = None


def upgrade() -> None:
    state = op.create_table(
        "state",
        Column("revision", Text, nullable=False),
        Column("had_app", Boolean, nullable=False),
    )
    op.bulk_insert(state, [{"revision": "empty", "had_app": False}])
    op.create_table(
        "plans",
        Column("name", Text, primary_key=True),
        Column("settings", Text, nullable=False),
    )
    op.create_table(
        "accounts",
        Column("name", Text, primary_key=True),
        Column("plan", Text),
        Column("settings", Text, nullable=False),
    )
    op.create_table(
        "apps",
        Column("id", Text, primary_key=True),
        Column("key", Text, nullable=False, unique=True),
        Column("account", Text, index=True),
        Column("settings", Text, nullable=False),
    )
    op.create_table(
        "passwords",
        Column("account", Text, primary_key=True),
        Column("hash", Text, nullable=False),
    )
    op.create_table(
        "usage",
        Column("day", Text, primary_key=True),
        Column("metric", Text, primary_key=True),
        Column("account", Text, primary_key=True),
        Column("app", Text, primary_key=True),
        Column("run", Text, primary_key=True),
        Column("amount", BigInteger, nullable=False),
    )
    op.create_table(
        "actions",
        Column("id", Integer, primary_key=True),
        Column("time", Double, nullable=False),
        Column("actor", Text, nullable=False),
        Column("action", Text, nullable=False),
        Column("target", Text, nullable=False),
        Column("account", Text),
        Column("detail", Text, nullable=False),
    )
