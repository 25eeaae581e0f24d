"""The ids and names that have been given out, and indexes by which one account's rows are found."""

from alembic import op
from sqlalchemy import Boolean, Column, Text

revision = "0003"
down_revision = "0002"

# Entries that were deleted before this table existed are known from their usage and from the log.
_KNOWN = {
    "app": """SELECT id AS name FROM apps UNION SELECT app FROM usage
        UNION SELECT target FROM actions WHERE action = 'app.delete'""",
    "account": """SELECT name FROM accounts UNION SELECT account FROM usage WHERE account != ''
        UNION SELECT account FROM actions WHERE account IS NOT NULL""",
}


def upgrade() -> None:
    op.create_table(
        "used_names",
        Column("kind", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("deleted", Boolean, nullable=False),
    )
    for kind, names in _KNOWN.items():
        op.execute(f"INSERT INTO used_names SELECT '{kind}', name, false FROM ({names}) AS known")
    op.create_index("ix_usage_account", "usage", ["account", "day"])
    op.create_index("ix_actions_account", "actions", ["account", "id"])
