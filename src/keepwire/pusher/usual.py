"""The short way for the usual publish: a few events, signed as every SDK signs it.

An app's usual publishes of one round go to the hub together, so that most of the work is done once for all
of them. Whatever is in doubt is left untouched for `api.py`, which has all the rules and says what is wrong.
"""

import time
from functools import partial

from msgspec import Struct

from keepwire.hub.broker import Event
from keepwire.hub.parts import EVENT_COST, KEPT_EVENT_COST, PART_SIZE
from keepwire.hub.state import PAUSING, AppState
from keepwire.limits.overload import Shed
from keepwire.net.http import HttpError, Request, known_heads, response
from keepwire.net.http_link import HttpLink
from keepwire.protocol.inbound import BATCH, PUBLISH
from keepwire.protocol.signing import MAX_CLOCK_SKEW
from keepwire.pusher.gateway import Gateway, refusal_error
from keepwire.pusher.publishing import FEW_EVENTS, checked
from keepwire.settings.tenancy import App
from keepwire.speedups import is_hmac, parse_publish
from keepwire.tenants.policy import Action, Refusal

_DONE = response(b"{}")
_PUBLISH = Action.PUBLISH
_MAX_SIZE = 32 * 1024


class _Batch(Struct, gc=False):
    """Its publishes are taken or refused as one, so it must fit in one of the hub's parts."""

    app: AppState
    events: list[Event]
    links: list[HttpLink]
    room: int


class UsualPublishes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._hub, self._scheduler = gateway, gateway.hub, gateway.hub.scheduler
        self._prefix = gateway.settings.path_prefix.encode()
        # Events with history are apart, so that the others neither wait for the disk nor fail with it.
        self._plain: dict[AppState, _Batch] = {}
        self._kept: dict[AppState, _Batch] = {}
        self._last_share = self._scheduler.own

    def take(self, link: HttpLink, data: bytes) -> bool:
        """Returns whether it has taken all of the data, which is then one request or the start of one."""
        if len(data) > _MAX_SIZE or (parsed := parse_publish(data, self._prefix)) is None:
            return False
        app_id, key, stamp, text, signature, head_text, body, is_intact, is_batch = parsed
        head, policy = known_heads.get(head_text), self._gateway.directory.by_id.get(app_id)
        if head is None or policy is None or head.has_options or head.length > _MAX_SIZE or policy.has_rates:
            return False
        settings = policy.settings
        if (
            key != settings.key
            or not -MAX_CLOCK_SKEW <= stamp - time.time() <= MAX_CLOCK_SKEW
            or not is_hmac(settings.secret, text, signature)
        ):
            return False
        app = self._hub.apps.of(policy)
        if len(body) != head.length or not is_intact:
            return len(body) < head.length and link.wait_for_body(app.share, data)
        if not (events := _events_in(settings, body, is_batch)):
            return False
        batches, overhead = self._plain, EVENT_COST
        for event in events if policy.rules else ():
            if policy.rule(event.channel).history:
                batches, overhead = self._kept, KEPT_EVENT_COST
        cost = (len(body) + overhead) * len(events)
        if (batch := batches.get(app)) and cost <= batch.room:
            batch.events += events
            batch.links.append(link)
            batch.room -= cost
        elif link.stream.table.unfinished_requests.over:
            return False
        else:
            # Under these, each publish has an answer of its own.
            alone = policy.blocks or policy.quota.plan.messages_per_day is not None
            batch = _Batch(app, events, [link], 0 if alone else PART_SIZE - cost)
        link.begin(Request(head, "/", link.stream.address, link, body, app.monitor), app.share)
        if len(batch.links) == 1:
            self._schedule(batches, batch)
        return True

    def _schedule(self, batches: dict[AppState, _Batch], batch: _Batch) -> None:
        scheduler, share, publish = self._scheduler, batch.app.share, partial(self._publish, batches, batch)
        batches[batch.app] = batch
        if share.fanout.jobs and scheduler.may_gather(share):
            publish()  # During a long fan-out it joins the next at once, and is answered meanwhile.
        elif not scheduler.may_go_on(share):
            share.soon(publish)
        elif share is self._last_share and scheduler.serving.ready:  # More of the same is likely to follow.
            share.before_fanout(publish)
        else:
            publish()
        self._last_share = share

    def _publish(self, batches: dict[AppState, _Batch], batch: _Batch) -> None:
        app, links = batch.app, batch.links
        if batches.get(app) is batch:
            del batches[app]
        app.monitor.counters.api_requests += len(links)
        try:
            self._gateway.check_load(app, Shed.PUBLISHES)
            if self._scheduler.holds_up_a_pause:
                raise refusal_error(PAUSING)
            if refusal := app.policy.refusal(_PUBLISH, time.time()):
                raise refusal_error(refusal)
            self._hub.publish(app, batch.events, None, partial(_answer, links))
        except HttpError as error:
            _refuse(links, error)
        except Exception:  # After a fault of ours, nobody can say which of them took effect.
            for link in links:
                link.stream.abort()
            raise


def _events_in(settings: App, body: bytes, is_batch: bool) -> list[Event] | None:
    """None if the body has a mistake, many events, or more to say than events."""
    events: list[Event] = []
    try:
        for wanted in BATCH.decode(body).batch if is_batch else (PUBLISH.decode(body),):
            events += checked(settings, wanted)
            if wanted.info or wanted.idempotency_key or len(events) > FEW_EVENTS:
                return None
    except (ValueError, RecursionError, HttpError):
        return None
    return None if is_batch and len(events) > settings.max_batch else events


def _answer(links: list[HttpLink], refusal: Refusal | None) -> None:
    if refusal:
        _refuse(links, refusal_error(refusal))
    else:
        for link in links:
            link.respond(_DONE)


def _refuse(links: list[HttpLink], error: HttpError) -> None:
    for link in links:
        link.respond(error)
