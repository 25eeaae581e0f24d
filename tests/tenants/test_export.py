"""A usage export holds one day at a time, however many it covers."""

import json
import os
import tracemalloc
from contextlib import redirect_stdout
from datetime import date, datetime, timedelta
from pathlib import Path

import pytest

from keepwire.cli import records
from keepwire.tenants import usage
from keepwire.tenants.meter import Sheet
from tests.console.support import Console

FIRST, APPS = date(2030, 1, 1), 50


def fill(registry, days, apps=APPS):
    for day in range(days):
        lines = [(("messages", "日本", f"app-{app}"), 10**app if app < 9 else 1) for app in range(apps)]
        usage.record(registry.store, Sheet(str(FIRST + timedelta(day)), "run", lines), lines)


def peak(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("form", ["usage", "usage.csv", "--json", "--csv", "a table"])
def test_memory_does_not_grow_with_the_days(tmp_path, form):
    def export(days):
        until = FIRST + timedelta(days - 1)
        if form.startswith("usage"):
            with console.operator.stream("GET", form, params={"until": str(until)}) as response:
                assert sum(map(len, response.iter_raw())) > days * APPS * 20
        else:
            with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere):
                last = datetime.fromisoformat(str(until))
                records.print_usage(console.services.registry, None, last, form == "--json", form == "--csv")

    with Console(tmp_path) as console:
        fill(console.services.registry, 120)
        export(1)
        # Holding the 4,500 further rows would take over a megabyte. The console's own threads add a little.
        assert peak(lambda: export(120)) < peak(lambda: export(30)) + 400_000


@pytest.mark.parametrize("days", [0, 1, 3])
def test_what_is_streamed_reads_as_any_other_listing(keepwire, open_registry, capsys, days):
    fill(open_registry(), days, apps=9)
    text = keepwire("apps", "usage", "--json")
    rows = json.loads(text)
    assert len(rows) == days * 9 and text == json.dumps(rows, indent=2) + "\n"
    records.print_records(rows, ["day", "account", "app", "messages", "peak_connections"], False)
    assert capsys.readouterr().out == keepwire("apps", "usage")
