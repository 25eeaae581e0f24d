"""Runs the rows one after another, and judges each by what the quiet tenant saw."""

import asyncio
import time
from contextlib import closing

from keepwire.system.sockets import raise_descriptor_limit
from keepwire.tools.bench.drills.base import CannotRun, Setup
from keepwire.tools.bench.drills.monitor import MB, ProcessMonitor
from keepwire.tools.bench.drills.neighbours.noisy import NoisyTenant, NotProduced
from keepwire.tools.bench.drills.neighbours.overloads import hold_seconds
from keepwire.tools.bench.drills.neighbours.quiet import QuietTenant
from keepwire.tools.bench.drills.neighbours.rows import ROWS, Row
from keepwire.tools.bench.drills.verdict import Verdict, causes, delays
from keepwire.tools.bench.tally import Stage, Tally

MAX_RISE_MS = 10
_IDLE_MS = 100  # A server that delays no event by this much more than the baseline's worst has recovered.
_FAILURES: dict[Stage, str] = {
    "dropped": "sockets closed",
    "connect": "connects failed",
    "publish": "requests failed",
    "delivery": "events lost, repeated or misplaced",
}


async def run(setup: Setup, verdict: Verdict) -> None:
    raise_descriptor_limit()
    names, not_run = setup.only or tuple(ROWS), []
    with QuietTenant(setup.target, setup.timeout) as quiet:
        await _measure(quiet, 0.1)  # The first connects and requests are slower than the rest.
        baseline = await _measure(quiet, hold_seconds(setup.load))
        if baseline.failures or not baseline.received:
            raise CannotRun(f"the quiet tenant fails even without an overload: {_failures(baseline)}")
        verdict.note(f"Baseline: {baseline.received:,} deliveries{delays(baseline)}")
        for name in names:
            try:
                await _run_row(name, ROWS[name], setup, quiet, baseline, verdict)
            except NotProduced as reason:
                verdict.note(f"{name}: NOT RUN: {reason}")
                not_run.append(name)
    if setup.pid is None:
        verdict.note("Memory and restarts were not watched: give --pid")
    if not verdict.checks:
        raise CannotRun("none of the overloads could be produced")
    if not_run:
        verdict.note(
            f"{len(not_run)} of {len(names)} rows were not run, and so did not pass: {', '.join(not_run)}"
        )


async def _run_row(
    name: str, row: Row, setup: Setup, quiet: QuietTenant, baseline: Tally, verdict: Verdict
) -> None:
    if row.configuration and not setup.webhook_sink:
        raise NotProduced(f"it needs {row.configuration} that the drill can set only on a server of its own")
    with closing(NoisyTenant(setup)) as noisy:
        if row.prepare:
            await _wait_for_recovery(setup, quiet, baseline)
            noisy.restart_clock()
            await row.prepare(noisy)
        await _wait_for_recovery(setup, quiet, baseline)
        if row.retries and not await quiet.publish_with_key():
            raise NotProduced("the server does not honour an idempotency key even without an overload")
        async with ProcessMonitor(setup.pid, setup.seconds) as monitor:
            await quiet.start()
            noisy.restart_clock()
            outcome, not_produced = None, None
            try:
                outcome = await row.overload(noisy)
            except NotProduced as reason:
                not_produced = reason
            # A server may do part of the work after it has answered.
            await asyncio.sleep(hold_seconds(setup.load) / 3)
            seen = await quiet.stop()
            monitor.sample()

    if outcome and outcome.holds is None:
        verdict.note(f"{name}: {outcome.text}")
    elif outcome:
        verdict.check(bool(outcome.holds), f"{name}: {outcome.text}")
    for holds, evidence in _findings(seen, baseline, monitor):
        if outcome or not holds:  # Part of an overload can prove harm, but cannot earn a pass.
            verdict.check(holds, f"{name}: {evidence}")
    if seen.strain:
        verdict.note(f"{name}: the times may be the tester's own: {seen.strain}")
    if not_produced:
        raise not_produced


def _findings(seen: Tally, baseline: Tally, monitor: ProcessMonitor) -> list[tuple[bool, str]]:
    p99, before = seen.latency.ms(99), baseline.latency.ms(99) or 0
    latency = "no event arrived"
    if p99 is not None:
        latency = (
            f"quiet p99 {p99:,.1f} ms ({p99 - before:+,.1f}), "
            f"worst {seen.latency.ms(100):,.1f} ms (baseline {baseline.latency.ms(100):,.1f})"
        )
    findings = [
        (p99 is not None and p99 - before <= MAX_RISE_MS, latency),
        (not seen.failures, _failures(seen)),
    ]
    if memory := [sample.usage.memory / MB for sample in monitor.samples]:
        usage = f"server memory {memory[0]:,.0f} MB before, {max(memory):,.0f} at most"
        findings.append((not monitor.restarts, f"{usage}; {monitor.restarts} processes ended"))
    return findings


def _failures(tally: Tally) -> str:
    return ", ".join(
        f"{tally.failed(stage):,} {what}{causes(tally, stage)}" for stage, what in _FAILURES.items()
    )


async def _measure(quiet: QuietTenant, seconds: float) -> Tally:
    await quiet.start()
    await asyncio.sleep(seconds)
    return await quiet.stop()


async def _wait_for_recovery(setup: Setup, quiet: QuietTenant, baseline: Tally) -> None:
    """Keeps a row from being blamed for, or refused because of, what the one before left behind."""
    deadline, limit = time.monotonic() + setup.seconds, (baseline.latency.ms(100) or 0) + _IDLE_MS
    while True:
        seen = await _measure(quiet, hold_seconds(setup.load) / 3)
        with closing(NoisyTenant(setup)) as noisy:
            admitted = await noisy.try_sockets(1)
        if admitted and not seen.failures and (seen.latency.ms(100) or 0) <= limit:
            return
        if time.monotonic() > deadline:
            sign = f"{_failures(seen)}{delays(seen)}" if admitted else "it refuses the noisy app's sockets"
            raise NotProduced(f"the server had not recovered after {setup.seconds:g} s: {sign}")
