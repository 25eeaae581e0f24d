"""The store's tables as they are today. migrations/ creates them."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

metadata = MetaData()

# One row. Every change to a plan, account or app updates it first, which also makes changes take turns.
state = Table(
    "state",
    metadata,
    Column("revision", Text, nullable=False),  # Random, so that a restored store never looks unchanged.
    Column("had_app", Boolean, nullable=False),
    Column("store_id", Text),  # Tells this store's cookies from those of another on the same host.
)

# `settings` is a JSON object of what was set, so that a new setting needs no migration.
plans = Table(
    "plans",
    metadata,
    Column("name", Text, primary_key=True),
    Column("settings", Text, nullable=False),
)
accounts = Table(
    "accounts",
    metadata,
    Column("name", Text, primary_key=True),
    Column("plan", Text),
    Column("settings", Text, nullable=False),
)
apps = Table(
    "apps",
    metadata,
    Column("id", Text, primary_key=True),
    Column("key", Text, nullable=False, unique=True),
    Column("account", Text, index=True),
    Column("settings", Text, nullable=False),
)

# Every id and name that an app or account has had. Rows are never removed.
used_names = Table(
    "used_names",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("deleted", Boolean, nullable=False),
)

# In `passwords`, `usage` and `actions`, the columns `account` and `app` hold identities.

# Apart from `accounts`, because an account from the settings file may have a password too.
passwords = Table(
    "passwords",
    metadata,
    Column("account", Text, primary_key=True),
    Column("hash", Text, nullable=False),
)

# Each run of a process has rows of its own with its totals so far, so storing them twice does no harm.
usage = Table(
    "usage",
    metadata,
    Column("day", Text, primary_key=True),
    Column("metric", Text, primary_key=True),
    Column("account", Text, primary_key=True),  # Empty for an app without one.
    Column("app", Text, primary_key=True),
    Column("run", Text, primary_key=True),
    Column("amount", BigInteger, nullable=False),
    Index("ix_usage_account", "account", "day"),
)

actions = Table(
    "actions",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("time", Double, nullable=False),
    Column("actor", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("target", Text, nullable=False),
    Column("account", Text),
    Column("detail", Text, nullable=False),
    Column("trimmed_with", Text),  # The actor without its token. Null in a row that 0.1.0 wrote.
    Index("ix_actions_account", "account", "id"),
    Index("ix_actions_trimmed_with", "trimmed_with", "id"),
)

# The console's tokens, logins and links. `stamp` is that of the account's password when one was issued.
credentials = Table(
    "credentials",
    metadata,
    Column("id", Text, primary_key=True),
    Column("digest", Text, nullable=False, unique=True),
    Column("kind", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("account", Text),
    Column("stamp", Text),
    Column("created", Double, nullable=False),
    Column("expires", Double),
)

# Apart from `credentials`, where 0.1.0 takes any link for the operator's. `account` is an identity.
invitations = Table(
    "invitations",
    metadata,
    Column("account", Text, primary_key=True),
    Column("digest", Text, nullable=False),
    Column("stamp", Text),
    Column("expires", Double, nullable=False),
)

operator_webhooks = Table(
    "operator_webhooks",
    metadata,
    Column("id", Text, primary_key=True),
    Column("created", Double, nullable=False),
    Column("owner", Text, nullable=False),
    Column("event", Text, nullable=False),
    Column("status", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("answer", Text),
    Column("due", Double),  # Null unless it is pending.
    Column("retry_until", Double, nullable=False),
    Column("keep_until", Double, nullable=False),
    Index("ix_operator_webhooks_due", "due"),
    Index("ix_operator_webhooks_owner", "owner", "created"),
)

idempotency_keys = Table(
    "idempotency_keys",
    metadata,
    Column("id", Text, primary_key=True),
    Column("owner", Text, nullable=False),
    Column("created", Double, nullable=False),
    Column("size", Integer, nullable=False),
    Column("request", Text, nullable=False),
    Column("attempt", Text, nullable=False),
    Column("applied", Boolean, nullable=False),
    Column("answer", LargeBinary),
    Index("ix_idempotency_keys_owner", "owner", "created", "size"),
    Index("ix_idempotency_keys_created", "created"),
)
