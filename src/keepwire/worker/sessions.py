"""A session's own fields of its record, in both directions."""

from typing import Any

from keepwire.hub.state import AppState
from keepwire.net.link import Link
from keepwire.net.sse import EventStream, MixedEventStream
from keepwire.net.stream_link import StreamLink
from keepwire.net.websocket import CompressedWebSocket, WebSocket
from keepwire.net.xhr import XhrLink
from keepwire.pusher.allowance import Allowance
from keepwire.pusher.gateway import Gateway
from keepwire.pusher.session import Session, Waiting
from keepwire.worker import records
from keepwire.worker.records import SessionRecord

RECORDS: dict[type[StreamLink], type[SessionRecord]] = {
    WebSocket: SessionRecord,
    CompressedWebSocket: records.CompressedRecord,
    EventStream: records.EventStreamRecord,
    MixedEventStream: records.MixedEventStreamRecord,
    XhrLink: records.XhrRecord,
}
LINKS = {record: link for link, record in RECORDS.items()}


def session_fields(session: Session) -> dict[str, Any]:
    allowance = session.allowance
    return {
        "app": session.app.id,
        "socket_id": session.socket_id,
        "channels": session.channels.copy(),
        "user": session.user,
        "watchlist": session.app.users.watchlists.get(session.link, ()),
        "waiting": session.waiting and list(session.waiting.messages),
        "pinged_at": session.pinged_at,
        "auth_by": allowance.auth_by,
        "frames_full_at": allowance.frames_full_at,
        "subscribes_full_at": allowance.subscribes_full_at,
        "pings_full_at": allowance.pings_full_at,
        "resumes_full_at": allowance.resumes_full_at,
        "violations": allowance.violations,
    }


def restore_session(gateway: Gateway, app: AppState, link: Link, record: SessionRecord) -> Session:
    """Enters it in the app's tables too. `AppState.remove` undoes that."""
    session = Session(gateway, app, link, record.socket_id)
    session.waiting, session.pinged_at = Waiting(record.waiting) if record.waiting else None, record.pinged_at
    session.allowance = Allowance(
        auth_by=record.auth_by,
        frames_full_at=record.frames_full_at,
        subscribes_full_at=record.subscribes_full_at,
        pings_full_at=record.pings_full_at,
        resumes_full_at=record.resumes_full_at,
        violations=record.violations,
    )
    app.add(session)
    for name, user_id in record.channels.items():
        app.subscribe(session, app.open(name), user_id)
    if record.user:
        app.sign_in(session, record.user)
        app.watch(session, record.watchlist)
    return session
