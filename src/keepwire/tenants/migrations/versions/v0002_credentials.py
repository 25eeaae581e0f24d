"""The console's tokens, logins and sign-in links."""

from alembic import op
from sqlalchemy import Column, Double, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "credentials",
        Column("id", Text, primary_key=True),
        Column("digest", Text, nullable=False, unique=True),
        Column("kind", Text, nullable=False),
        Column("name", Text, nullable=False),
        Column("account", Text),
        Column("stamp", Text),
        Column("created", Double, nullable=False),
        Column("expires", Double),
    )
