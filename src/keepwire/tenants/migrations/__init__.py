"""Alembic revisions of the store.

To add one, write versions/vNNNN_topic.py with the next number as its `revision`. It may only add (tables,
indexes, columns that are optional), because the release before it goes on using the store.
"""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

_FOLDER = Path(__file__).parent


def are_due(db: Connection) -> bool:
    """Answers without Alembic, which is large and would refuse a later release's revision."""
    if not inspect(db).has_table("alembic_version"):
        return True
    latest = max(path.name[1:5] for path in _FOLDER.glob("versions/v*.py"))
    return (db.scalar(text("SELECT version_num FROM alembic_version")) or "") < latest


def run(db: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(_FOLDER).replace("%", "%%"))
    command.upgrade(config, "head")
