import sqlite3
from contextlib import closing

import pytest

from keepwire.tools.console.charts import Charts, Point, message_rates
from keepwire.tools.console.sampler import Sample

T = 7200 * 250_000  # The start of a step of every span.


@pytest.fixture
def charts(tmp_path):
    return Charts(tmp_path)


def stored(folder):
    with closing(sqlite3.connect(folder / "charts-v1.db")) as database:
        return database.execute("SELECT step, time, app FROM points").fetchall()


def test_a_time_without_a_reading_is_a_gap_and_an_idle_app_is_zero(charts):
    charts.record(T, {"a": Point(3, 2, 1.5)})
    charts.record(T + 10, {"b": Point(1, 1, 0)})
    chart = charts.read(T + 10, "30m", ["a"])
    assert chart.times == list(range(T + 15 - 1800, T + 15, 5))
    assert chart.connections[-4:] == [None, 3, None, 0]
    assert chart.messages[-4:] == [None, 1.5, None, 0]


def test_the_step_that_is_under_way_is_not_yet_a_gap(charts):
    charts.record(T, {})
    assert charts.read(T + 5, "30m", None, since=T).connections == [0]
    assert charts.read(T + 10, "30m", None, since=T).connections == [0, None]


def test_apps_add_up_to_an_account_and_to_the_server(charts):
    charts.record(T, {"a": Point(1, 1, 1), "b": Point(2, 2, 2), "c": Point(4, 4, 4)})
    assert [charts.read(T, "30m", apps).channels[-1] for apps in (["a", "b"], [], None)] == [3, 0, 7]


@pytest.mark.parametrize("span", ["24h", "30d"])
def test_long_spans_keep_the_peak_of_connections_and_the_mean_of_messages(charts, span):
    for offset, apps in enumerate([{"a": Point(9, 1, 30)}, {}, {"a": Point(2, 5, 0)}]):
        charts.record(T + 5 * offset, apps)
    chart = charts.read(T + 10, span, ["a"])
    assert (chart.connections[-2:], chart.channels[-1], chart.messages[-1]) == ([None, 9], 5, 10)


@pytest.mark.parametrize("span", ["24h", "30d"])
def test_the_peak_of_messages_is_that_of_a_reading_and_not_of_a_mean(charts, span):
    for offset, (a, b) in enumerate([(90, 0), (0, 60), (0, 0)]):
        owners = {"app:a": a, "app:b": b, "account:both": a + b}
        charts.record(T + 5 * offset, {"a": Point(1, 1, a), "b": Point(1, 1, b)}, owners)
    whose = [(None, ""), (["b"], "app:b"), (["a", "b"], "account:both")]
    assert [charts.read(T + 10, span, apps, owner=owner).peak_messages for apps, owner in whose] == [
        90,
        60,
        90,
    ]


def test_two_consoles_that_overlap_count_once_and_the_next_keeps_the_past(charts, tmp_path):
    successor = Charts(tmp_path)
    charts.record(T, {"a": Point(1, 1, 10)})
    successor.record(T + 1, {"a": Point(1, 1, 10)})
    successor.record(T + 5, {"a": Point(1, 1, 40)})
    assert successor.read(T + 5, "30m", ["a"], since=T).messages == [10, 40]
    assert successor.read(T + 5, "24h", ["a"], since=T).messages == [25]


def test_idle_apps_and_old_points_take_no_room(charts, tmp_path):
    charts.record(T, {"busy": Point(1, 0, 0), "idle": Point(0, 0, 0)})
    assert {app for _, _, app in stored(tmp_path)} == {"", "busy"}
    later = T + 31 * 86400
    charts.record(later, {})
    assert {time for _, time, _ in stored(tmp_path)} == {later}


def test_a_worker_that_restarted_does_not_take_messages_away_from_another():
    def sample(taken, *counts):
        apps = [
            {"app_id": "a", "counters": {"events": 0, "client_events": 0, "deliveries": n}} for n in counts
        ]
        return Sample(taken, {f"worker-{n}": {"apps": [app]} for n, app in enumerate(apps)}, {}, None)

    assert message_rates(sample(0, 1000, 1000), sample(5, 1050, 10)) == {"a": 12}


def test_the_files_are_for_their_owner_alone(charts, tmp_path):
    charts.record(T, {"a": Point(1, 1, 1)})
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("charts-v1.db*")} == {0o600}
