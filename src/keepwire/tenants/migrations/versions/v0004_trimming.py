"""An index by which the log of actions is trimmed. `actions.record` fills the column in older rows."""

from alembic import op
from sqlalchemy import Column, Text

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("actions", Column("trimmed_with", Text))
    op.create_index("ix_actions_trimmed_with", "actions", ["trimmed_with", "id"])
