"""A report as one HTML file, with its charts in SVG and no script."""

from collections.abc import Iterable, Mapping
from html import escape

from keepwire.tools.bench.display import columns_of
from keepwire.tools.bench.results import Figures, Report

_CHARTS = {
    "Latency, ms": {"p50": "p50_ms", "p95": "p95_ms", "p99": "p99_ms"},
    "Connections": {"target": "target", "active": "active", "dropped": "dropped"},
    "Events since the step began": {
        "expected": "expected",
        "received": "received",
        "publish errors": "publish_errors",
    },
    "Server CPU, % of a core": {"CPU": "server_cpu_percent"},
    "Server memory, MB": {"resident": "server_memory_mb"},
}
_COLOURS = ("#3b82f6", "#10a37f", "#e5484d")
_LEFT, _TOP, _WIDTH, _HEIGHT = 70, 10, 440, 170
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 1120px; margin: 2rem auto; padding: 0 1rem }
.verdict { white-space: pre-line; padding: .6rem 1rem; border-left: 4px solid #e5484d; background: #8881 }
.passed { border-color: #10a37f }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid #8884 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 1.5rem }
figure { margin: 0 } figcaption span { margin-left: .8rem } text { fill: currentColor; font-size: 11px }
"""


def render(report: Report) -> str:
    steps = [
        {"result": "failed" if step.likely_cause else "passed", "errors": f"{step.error_percent:.3g}%"}
        | columns_of(step.figures)
        for step in report.steps
    ]
    failures = [
        {"step": step.channels, "stage": f.stage, "cause": f.cause, "count": f.count, "sample": f.sample}
        for step in report.steps
        for f in step.failures
    ]
    warnings = [{"step": step.channels, "warning": step.warning} for step in report.steps if step.warning]
    charts = "".join(_chart(title, series, report.lines) for title, series in _CHARTS.items())
    settings = ", ".join(f"{name} {value}" for name, value in report.settings.items() if value is not None)
    title = escape(f"keepwire bench: {report.server}")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width"><title>{title}</title><style>{_STYLE}</style>'
        f'<h1>{title}</h1><p class="verdict{" passed" * report.passed}">{escape(report.verdict)}</p>'
        f"{_table('Steps', steps)}{_table('Failures', failures)}{_table('Warnings', warnings)}"
        f'<h2>Over time</h2><div class="charts">{charts}</div>'
        f"<p>Started {report.started}, with {escape(settings)}.</p></html>\n"
    )


def _table(title: str, rows: Iterable[Mapping[str, object]]) -> str:
    def row(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"

    if not (rows := list(rows)):
        return ""
    body = "".join(row("td", entry.values()) for entry in rows)
    return f"<h2>{title}</h2><table>{row('th', rows[0])}{body}</table>"


def _chart(title: str, series: dict[str, str], lines: list[Figures]) -> str:
    points = {
        label: [(line.elapsed, value) for line in lines if (value := getattr(line, name)) is not None]
        for label, name in series.items()
    }
    values = [value for curve in points.values() for _, value in curve]
    if not values:
        return ""
    top, end = max(values) or 1, lines[-1].elapsed or 1
    shapes, legend = [], []
    for part in (0, 0.25, 0.5, 0.75, 1):
        x, y = _LEFT + _WIDTH * part, _TOP + _HEIGHT * (1 - part)
        shapes.append(
            f'<path d="M{_LEFT} {y}h{_WIDTH}" stroke="#8884"/>'
            f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{top * part:,.{int(top < 20)}f}</text>'
            f'<text x="{x}" y="{_TOP + _HEIGHT + 18}" text-anchor="middle">{end * part:,.0f} s</text>'
        )
    for (label, curve), colour in zip(points.items(), _COLOURS, strict=False):
        places = [(_LEFT + _WIDTH * at / end, _TOP + _HEIGHT * (1 - value / top)) for at, value in curve]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
        shapes.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes.extend(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2" fill="{colour}"/>' for x, y in places)
        legend.append(f'<span style="color:{colour}">{label}</span>')
    return (
        f"<figure><figcaption><b>{title}</b>{''.join(legend)}</figcaption>"
        f'<svg viewBox="0 0 540 205" role="img" aria-label="{title}">{"".join(shapes)}</svg></figure>'
    )
