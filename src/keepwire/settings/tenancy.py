"""Apps, accounts and plans, whether they come from the file or from the store."""

from dataclasses import field
from datetime import date
from typing import Annotated, Any, Literal, get_args

from keepwire.limits.rate import Rate
from keepwire.protocol import inbound
from keepwire.settings.identity import Incarnation, identity_of
from keepwire.settings.intake import DropRules, SizeOrZero, TokenNames, Tokens
from keepwire.settings.rules import After, Bounds, WhenWritten
from keepwire.settings.section import Section
from keepwire.settings.values import (
    COMMAS,
    KB,
    MB,
    WHOLE,
    Amount,
    Count,
    Delay,
    HttpUrl,
    Moment,
    Pattern,
    RateLimit,
    Seconds,
    Size,
    Text,
)

WhenSlow = Literal["disconnect", "drop", "latest", "block"]
WebhookKind = Literal[
    "channel_occupied",
    "channel_vacated",
    "member_added",
    "member_removed",
    "client_event",
    "cache_miss",
    "subscription_count",
]
_HeaderName = Annotated[str, Bounds(pattern=r"^[A-Za-z0-9_-]+$")]
_HeaderValue = Annotated[str, Bounds(pattern=r"^[ -~]*$")]
_Metadata = Annotated[dict[Annotated[Text, Bounds(max_length=100)], Text], Bounds(max_length=50)]
# What no two apps may share, and so no plan can give.
_AN_APPS_OWN = (
    *("id", "key", "secret", "account", "incarnation"),
    *("previous_secret", "previous_secret_until", "intake_tokens", "read_tokens"),
)


class Webhook(Section):
    url: HttpUrl
    events: tuple[WebhookKind, ...] = get_args(WebhookKind)
    channels: Annotated[tuple[Pattern, ...], Bounds(max_length=20), COMMAS] = ("*",)
    headers: dict[_HeaderName, _HeaderValue] = field(default_factory=dict)
    batch: bool = False


def _check_rewind(given: int | str) -> int | str:
    inbound.rewind(given)
    return given


class ChannelRule(Section):
    match: Pattern
    history: Amount = 0
    history_age: Seconds = 3600
    when_slow: WhenSlow | None = None
    rewind: Annotated[int | str, After(_check_rewind)] = 0
    cache_by_name: bool = False

    def __post_init__(self) -> None:
        if any(inbound.rewind(self.rewind)) and not self.history:
            raise ValueError("rewind needs history, from which it reads")


def _fits_in_signatures(key: str) -> str:
    if not key.isascii() or not key.isprintable() or set(key) & set(" :/?#&%"):
        raise ValueError("expected ASCII without spaces or any of : / ? # & %")
    return key


class App(Section):
    id: Text
    key: Annotated[Text, After(_fits_in_signatures)]
    secret: Text = field(repr=False)
    name: Text | None = None
    account: Text | None = None
    incarnation: Incarnation = 0
    enabled: bool = True
    previous_secret: Text | None = field(default=None, repr=False)
    previous_secret_until: Moment | None = None

    client_events: bool = True
    subscription_count: bool = False
    watchlists: bool = True
    compression: bool = False
    trace_payloads: bool = False
    allowed_origins: Annotated[tuple[Pattern, ...], Bounds(max_length=100), COMMAS] = ()
    auth_deadline: Seconds | None = None
    cache_ttl: Seconds = 1800
    when_slow: WhenSlow = "disconnect"
    channels: Annotated[tuple[ChannelRule, ...], Bounds(max_length=100)] = ()
    webhooks: Annotated[tuple[Webhook, ...], Bounds(max_length=20)] = ()

    max_connections: Count | None = None
    max_channels_per_connection: Count = 1000
    max_subscriptions: Count = 250_000
    max_presence_members: Count = 10_000
    max_member_size: Size = 10 * KB
    max_event_size: Size = 100 * KB
    max_batch: Annotated[int, Bounds(gt=0, le=1000), WHOLE] = 10
    max_history_size: Size = 64 * MB

    frame_rate: RateLimit = Rate(20, 1)
    frame_burst: Count = 40
    user_rate: RateLimit = Rate(100, 1)
    publish_rate: RateLimit | None = None
    read_rate: RateLimit | None = None
    connect_rate: RateLimit | None = None
    address_rate: RateLimit | None = None

    intake_tokens: Tokens = ()
    read_tokens: Tokens = ()
    token_names: TokenNames = field(default_factory=dict)
    quiet_after: Seconds = 600
    max_tokens: Annotated[int, Bounds(ge=0, le=100), WHOLE] = (
        5  # Of each kind, that can be made for a stored app.
    )
    intake_rate: RateLimit = Rate(1200, 60)
    max_series: Amount | None = None
    max_new_series: Amount | None = None
    max_streams: Amount | None = None
    max_new_streams: Amount | None = None
    samples_per_day: Amount | None = None
    log_bytes_per_day: SizeOrZero | None = None
    trace_bytes_per_day: SizeOrZero | None = None
    drop_metrics: DropRules = ()
    drop_attributes: Annotated[tuple[Pattern, ...], Bounds(max_length=50), COMMAS] = ()
    max_queries: Count = 4
    max_query_range: Seconds = 32 * 86400
    query_timeout: Seconds = 30

    @property
    def identity(self) -> str:
        return identity_of(self.id, self.incarnation)

    def __post_init__(self) -> None:
        for rule in self.channels:
            when_slow = rule.when_slow or self.when_slow
            if rule.history and when_slow in ("drop", "latest"):
                raise ValueError(
                    f'channels "{rule.match}" have history, which promises every event, but when_slow = '
                    f'"{when_slow}" discards events; use "disconnect" or "block" for them'
                )


def _suit_an_app(defaults: dict[str, Any]) -> dict[str, Any]:
    from pydantic import ValidationError

    from keepwire.settings.errors import explain

    if own := [name for name in defaults if name in _AN_APPS_OWN]:
        raise ValueError(f"cannot hold {own[0]}, which is each app's own")
    try:
        app = App.model_validate({"id": "1", "key": "k", "secret": "s"} | defaults)
    except ValidationError as error:
        raise ValueError(": ".join(filter(None, explain(error, App)[0]))) from None
    return app.model_dump(include=defaults, exclude_unset=True)


class Plan(Section):
    """Limits on the sum of an account's apps. One that is left out does not apply."""

    name: Text
    max_apps: Amount | None = None
    max_connections: Amount | None = None
    messages_per_day: Amount | None = None
    publish_rate: RateLimit | None = None
    read_rate: RateLimit | None = None
    connect_rate: RateLimit | None = None
    samples_per_day: Amount | None = None
    log_bytes_per_day: SizeOrZero | None = None
    trace_bytes_per_day: SizeOrZero | None = None
    max_streams: Amount | None = None
    max_new_streams: Amount | None = None
    # These cap each app's own setting.
    max_event_size: Size | None = None
    max_history: Amount | None = None
    max_history_size: Size | None = None
    max_series: Amount | None = None
    max_new_series: Amount | None = None
    intake_rate: RateLimit | None = None
    max_tokens: Amount | None = None
    max_queries: Count | None = None
    max_query_range: Seconds | None = None
    query_timeout: Seconds | None = None

    # What an account's new apps start with.
    app_defaults: Annotated[dict[str, Any], WhenWritten(_suit_an_app)] = field(default_factory=dict)


class Account(Section):
    name: Text
    plan: Text | None = None
    expires: date | None = None  # The last day that is paid for, in UTC.
    grace: Delay = 3 * 86400
    suspended: bool = False
    contact: Text | None = None
    metadata: _Metadata = field(default_factory=dict)  # The operator's, such as a customer's id.
    incarnation: Incarnation = 0

    @property
    def identity(self) -> str:
        return identity_of(self.name, self.incarnation)
