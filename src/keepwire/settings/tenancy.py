"""Apps, accounts and plans, whether they come from the file or from the store."""

from datetime import date
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    AwareDatetime,
    Field,
    StringConstraints,
    ValidationError,
    field_validator,
    model_validator,
)

from keepwire.protocol import inbound
from keepwire.settings.errors import explain
from keepwire.settings.identity import Incarnation, identity_of
from keepwire.settings.intake import DropRules, SizeOrZero, TokenNames, Tokens
from keepwire.settings.values import (
    KB,
    MB,
    Amount,
    Count,
    Delay,
    HttpUrl,
    Pattern,
    Patterns,
    RateLimit,
    Seconds,
    Section,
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
_HeaderName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]+$")]
_HeaderValue = Annotated[str, StringConstraints(pattern=r"^[ -~]*$")]
_Metadata = dict[Annotated[Text, Field(max_length=100)], Text]
# What no two apps may share, and so no plan can give.
_AN_APPS_OWN = (
    *("id", "key", "secret", "account", "incarnation"),
    *("previous_secret", "previous_secret_until", "intake_tokens", "read_tokens"),
)


class Webhook(Section):
    url: HttpUrl
    events: tuple[WebhookKind, ...] = get_args(WebhookKind)
    channels: Patterns = Field(("*",), max_length=20)
    headers: dict[_HeaderName, _HeaderValue] = Field(default_factory=dict)
    batch: bool = False


def _check_rewind(given: int | str) -> int | str:
    inbound.rewind(given)
    return given


class ChannelRule(Section):
    match: Pattern
    history: Amount = 0
    history_age: Seconds = 3600
    when_slow: WhenSlow | None = None
    rewind: Annotated[int | str, AfterValidator(_check_rewind)] = 0
    cache_by_name: bool = False

    @model_validator(mode="after")
    def _rewinds_history(self) -> Self:
        if any(inbound.rewind(self.rewind)) and not self.history:
            raise ValueError("rewind needs history, from which it reads")
        return self


class App(Section):
    id: Text
    key: Text
    secret: Text = Field(repr=False)
    name: Text | None = None
    account: Text | None = None
    incarnation: Incarnation = 0
    enabled: bool = True
    previous_secret: Text | None = Field(None, repr=False)
    previous_secret_until: AwareDatetime | None = None

    client_events: bool = True
    subscription_count: bool = False
    watchlists: bool = True
    compression: bool = False
    trace_payloads: bool = False
    allowed_origins: Patterns = Field((), max_length=100)
    auth_deadline: Seconds | None = None
    cache_ttl: Seconds = 1800
    when_slow: WhenSlow = "disconnect"
    channels: tuple[ChannelRule, ...] = Field((), max_length=100)
    webhooks: tuple[Webhook, ...] = Field((), max_length=20)

    max_connections: Count | None = None
    max_channels_per_connection: Count = 1000
    max_subscriptions: Count = 250_000
    max_presence_members: Count = 10_000
    max_member_size: Size = 10 * KB
    max_event_size: Size = 100 * KB
    max_batch: Count = Field(10, le=1000)
    max_history_size: Size = 64 * MB

    frame_rate: RateLimit = Field("20/s", validate_default=True)
    frame_burst: Count = 40
    user_rate: RateLimit = Field("100/s", validate_default=True)
    publish_rate: RateLimit | None = None
    read_rate: RateLimit | None = None
    connect_rate: RateLimit | None = None
    address_rate: RateLimit | None = None

    intake_tokens: Tokens = ()
    read_tokens: Tokens = ()
    token_names: TokenNames = Field(default_factory=dict)
    quiet_after: Seconds = 600
    max_tokens: Amount = Field(5, le=100)  # Of each kind, that can be made for a stored app.
    intake_rate: RateLimit = Field("1200/min", validate_default=True)
    max_series: Amount | None = None
    max_new_series: Amount | None = None
    max_streams: Amount | None = None
    max_new_streams: Amount | None = None
    samples_per_day: Amount | None = None
    log_bytes_per_day: SizeOrZero | None = None
    trace_bytes_per_day: SizeOrZero | None = None
    drop_metrics: DropRules = ()
    drop_attributes: Patterns = Field((), max_length=50)
    max_queries: Count = 4
    max_query_range: Seconds = 32 * 86400
    query_timeout: Seconds = 30

    @property
    def identity(self) -> str:
        return identity_of(self.id, self.incarnation)

    @field_validator("key")
    @classmethod
    def _fits_in_signatures(cls, key: str) -> str:
        if not key.isascii() or not key.isprintable() or set(key) & set(" :/?#&%"):
            raise ValueError("expected ASCII without spaces or any of : / ? # & %")
        return key

    @model_validator(mode="after")
    def _history_loses_nothing(self) -> Self:
        for rule in self.channels:
            when_slow = rule.when_slow or self.when_slow
            if rule.history and when_slow in ("drop", "latest"):
                raise ValueError(
                    f'channels "{rule.match}" have history, which promises every event, but when_slow = '
                    f'"{when_slow}" discards events; use "disconnect" or "block" for them'
                )
        return self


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

    app_defaults: dict[str, Any] = Field(default_factory=dict)  # What an account's new apps start with.

    @field_validator("app_defaults")
    @classmethod
    def _suit_an_app(cls, defaults: dict[str, Any]) -> dict[str, Any]:
        if own := [name for name in defaults if name in _AN_APPS_OWN]:
            raise ValueError(f"cannot hold {own[0]}, which is each app's own")
        try:
            app = App.model_validate({"id": "1", "key": "k", "secret": "s"} | defaults)
        except ValidationError as error:
            raise ValueError(": ".join(filter(None, explain(error, App)[0]))) from None
        return app.model_dump(mode="json", include=set(defaults), exclude_unset=True)


class Account(Section):
    name: Text
    plan: Text | None = None
    expires: date | None = None  # The last day that is paid for, in UTC.
    grace: Delay = 3 * 86400
    suspended: bool = False
    contact: Text | None = None
    metadata: _Metadata = Field(
        default_factory=dict, max_length=50
    )  # The operator's, such as a customer's id.
    incarnation: Incarnation = 0

    @property
    def identity(self) -> str:
        return identity_of(self.name, self.incarnation)
