"""Whose token a request carries, and whether that tenant may send or read just now."""

import asyncio
import base64
import time
from contextlib import suppress
from typing import NamedTuple

from keepwire.limits.rate import Check, Limiter, Rate, Verdict
from keepwire.logs import log
from keepwire.settings.intake import TOKEN_SETTINGS, TokenKind, token_digest, token_id
from keepwire.settings.server import Settings
from keepwire.system import files
from keepwire.tenants.directory import Directory
from keepwire.tenants.policy import Action, AppPolicy
from keepwire.tenants.roster import Roster, read_roster, roster_path
from keepwire.tools.intake.refusals import Refused


class Grant(NamedTuple):
    policy: AppPolicy
    role: TokenKind
    token: str  # Its id, which is no secret.


class Access:
    def __init__(self, settings: Settings, limiter: Limiter) -> None:
        self.directory = Directory(settings)
        self._limiter = limiter
        self._grace = settings.intake.grace if settings.intake else None
        self._roster = Roster(settings, self.directory)
        self._roster_path = roster_path(settings)
        self._stamp: files.Stamp | None = None
        self._knows_store = False
        self._grants: dict[str, Grant] = {}
        self._indexed: dict[str, AppPolicy] | None = None
        self.refresh()

    def refresh(self) -> None:
        self._roster.refresh()
        if not self._knows_store and (stamp := files.stamp(self._roster_path)) != self._stamp:
            self._stamp = stamp
            with suppress(OSError, ValueError):
                self._knows_store = bool(read_roster(self._roster_path))
        if self._indexed is not self.directory.by_id:  # The directory makes a new table for each change.
            self._indexed = self.directory.by_id
            self._index()

    def _index(self) -> None:
        self._grants = {}
        for policy in self.directory:
            for role, setting in TOKEN_SETTINGS.items():
                for digest in getattr(policy.settings, setting):
                    grant = Grant(policy, role, token_id(digest))
                    if self._grants.setdefault(digest, grant) is not grant:
                        log.occasionally(
                            "a token is in use twice; the first use counts", app=policy.settings.id
                        )

    def identify(self, authorization: str) -> Grant:
        self.refresh()  # One `stat`, so that a revocation or a renewal holds from the very next request.
        tokens = _tokens_in(authorization)
        for token in tokens:
            if grant := self._grants.get(token_digest(token)):
                return grant
        if not tokens:
            raise Refused("bad_token", "send a token, as a bearer token or as the password of basic auth")
        if not self._knows_store:  # A 401 would make good tenants' agents discard their data.
            raise Refused("store_down", "the list of tenants cannot be read just now")
        raise Refused("bad_token", "the token is not valid")

    def check(self, grant: Grant, role: TokenKind) -> None:
        if grant.role != role:
            raise Refused("wrong_token", f"this is a {grant.role} token, and this path needs a {role} token")
        self.check_active(grant.policy)

    def check_active(self, policy: AppPolicy) -> None:
        now, account = time.time(), policy.quota.account
        if account and self._grace is not None:
            now += account.grace - self._grace  # Apply the intake's grace instead of the account's.
        if refusal := policy.refusal(Action.TELEMETRY, now):
            raise Refused(refusal.cause, refusal.message)

    def cut_off_at(self, policy: AppPolicy) -> float:
        quota = policy.quota
        return quota.cut_off_at if self._grace is None else quota.expires_at + self._grace

    async def take_turn(self, grant: Grant) -> None:
        app, rate = grant.policy.settings, grant.policy.settings.intake_rate
        # Tenants make their own tokens, so replacing one must not buy a fresh allowance without end.
        all_tokens = Rate(rate.limit * max(app.max_tokens, len(app.intake_tokens)), rate.seconds)
        checks = Check(f"intake:token:{grant.token}", rate), Check(f"intake:app:{app.identity}", all_tokens)
        answer: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._limiter.take(checks, lambda verdict: None if answer.done() else answer.set_result(verdict))
        verdict = await answer
        if not verdict.allowed:
            whose = "this token" if verdict.check == checks[0] else "this app"
            raise Refused("rate", f"{whose} may send {verdict.check.rate} requests", verdict.retry_after)


def _tokens_in(authorization: str) -> list[bytes]:
    scheme, _, credentials = authorization.encode(errors="replace").strip().partition(b" ")
    if scheme.lower() == b"bearer":
        return [credentials.strip()]
    if scheme.lower() == b"basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(credentials).partition(b":")
            return [token for token in (password.strip(), user) if token]
    return []
