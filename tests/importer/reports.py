"""Reading the report of `keepwire import`."""

from pathlib import Path

SAMPLES = Path(__file__).parent / "samples"


def results(report):
    return {app["id"]: app["result"] for app in report["apps"]}


def left_out(report):
    return {(note["app"], note["setting"]) for note in report["not_carried_over"]}


def urgent(report):
    return {note["setting"]: note["reason"] for note in report["not_carried_over"] if note["action"]}


def has(keepwire, app_id, **expected):
    app = keepwire.json("apps", "show", app_id)
    assert {name: app[name] for name in expected} == expected
