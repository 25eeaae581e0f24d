// Connections, channels and messages: the figure now, above its past.
import { useEffect, useMemo, useRef, useState } from "preact/hooks";
import uPlot from "uplot";
import "uplot/dist/uPlot.min.css";
import { useResource } from "./api";
import { clock, compact, count, moment } from "./format";
import type { Chart, Figures } from "./types";
import { Choice, Notice } from "./ui";

const SPANS = {
  "30 min": { name: "30m", seconds: 1800, everyMs: 5000 },
  "24 hours": { name: "24h", seconds: 86_400, everyMs: 60_000 },
  "30 days": { name: "30d", seconds: 30 * 86_400, everyMs: 60_000 },
};
type Span = keyof typeof SPANS;

const TITLES = { connections: "Connections", channels: "Channels", messages: "Messages a second" };
const HEIGHT = 140;
const FEWEST_POINTS = 60;
const TICK_MINUTES = [1, 2, 5, 10, 30, 60, 120, 180, 360, 720];
const TICK_DAYS = [1, 2, 5, 10];
const dark = matchMedia("(prefers-color-scheme: dark)");

export function Charts({ url, now, error }: { url: string; now?: Figures; error?: Error }) {
  const [span, setSpan] = useState<Span>("30 min");
  const { name, seconds, everyMs } = SPANS[span];
  const past = useResource<Chart>(`${url}${url.includes("?") ? "&" : "?"}span=${name}`, everyMs);
  const known = useMemo(() => past.data && fromFirstReading(past.data), [past.data]);
  const chart = useGrowingGap(known, !!past.error);
  const trouble = error ?? past.error;
  const gaps = chart?.connections.includes(null);
  return (
    <section aria-label="Charts" class="stack">
      {trouble && <Notice tone="warn">No figures right now: {trouble.message}.</Notice>}
      <div class="charts">
        {(Object.keys(TITLES) as (keyof Figures)[]).map((figure) => (
          <Plot key={figure + span} figure={figure} chart={chart} seconds={seconds} now={now?.[figure]} />
        ))}
      </div>
      <div class="under-charts">
        <small>
          {gaps && "Shaded times have no figures: the server was not running, or did not answer."}
        </small>
        <Choice<Span>
          label="Time span"
          options={Object.keys(SPANS) as Span[]}
          value={span}
          onPick={setSpan}
        />
      </div>
    </section>
  );
}

function reshape(
  chart: Chart,
  times: number[],
  edit: (values: Chart["messages"]) => Chart["messages"],
): Chart {
  const { connections, channels, messages } = chart;
  return {
    ...chart,
    times,
    connections: edit(connections),
    channels: edit(channels),
    messages: edit(messages),
  };
}

/** A young server's few readings get the whole width. */
function fromFirstReading(chart: Chart): Chart {
  const first = chart.connections.findIndex((value) => value !== null);
  const start = Math.max(Math.min(first, chart.times.length - FEWEST_POINTS), 0);
  return reshape(chart, chart.times.slice(start), (values) => values.slice(start));
}

/** While the server is away, time still moves, and what passes is a gap. */
function useGrowingGap(chart: Chart | undefined, away: boolean): Chart | undefined {
  const heard = useRef(0);
  useEffect(() => void (heard.current = Date.now()), [chart]);
  if (!chart || !away) return chart;
  const missed = Math.min(Math.floor((Date.now() - heard.current) / 1000 / chart.step), chart.times.length);
  const times = chart.times.map((time) => time + missed * chart.step);
  return reshape(chart, times, (values) => [...values.slice(missed), ...Array(missed).fill(null)]);
}

function Plot(props: { figure: keyof Figures; chart?: Chart; seconds: number; now?: number | null }) {
  const { figure, chart, seconds, now } = props;
  const holder = useRef<HTMLDivElement>(null);
  const plot = useRef<uPlot>(null);
  const [pointed, setPointed] = useState<number | null>(null);

  useEffect(() => {
    const element = holder.current!;
    const made = (plot.current = new uPlot(options(element, seconds, setPointed), [[], []], element));
    const resizing = new ResizeObserver(() => made.setSize({ width: element.clientWidth, height: HEIGHT }));
    const recolour = () => made.redraw(false, true);
    resizing.observe(element);
    dark.addEventListener("change", recolour);
    return () => {
      resizing.disconnect();
      dark.removeEventListener("change", recolour);
      made.destroy();
    };
  }, []);
  useEffect(() => void (chart && plot.current?.setData([chart.times, chart[figure]])), [chart]);

  const values = chart?.[figure].filter((value) => value !== null) ?? [];
  // A point of messages is a mean, which hides the peak.
  const highest = figure === "messages" ? (chart?.peak_messages ?? 0) : 0;
  const peak = values.length ? Math.max(highest, ...values) : null;
  const time = pointed === null ? undefined : chart?.times[pointed];
  return (
    <figure class={`card plot ${figure}`} aria-label={TITLES[figure]}>
      <figcaption>
        <h2>{TITLES[figure]}</h2>
        <strong>{count(time ? chart?.[figure][pointed!] : now)}</strong>
        <small>
          {time
            ? (seconds > 3600 ? moment : clock)(time)
            : peak !== null && `peak ${count(Math.max(peak, now ?? 0))}`}
        </small>
      </figcaption>
      <div
        ref={holder}
        class="canvas"
        role="img"
        aria-label={`${TITLES[figure]} over time: ${peak === null ? "no figures" : `peak ${count(peak)}`}`}
      />
    </figure>
  );
}

function options(
  element: HTMLElement,
  seconds: number,
  onPoint: (index: number | null) => void,
): uPlot.Options {
  const colour = (name: string) => getComputedStyle(element).getPropertyValue(name);
  const axis = {
    stroke: () => colour("--faint"),
    font: "11px system-ui, sans-serif",
    ticks: { show: false },
  };
  const stamp: Intl.DateTimeFormatOptions =
    seconds > 86_400 ? { month: "short", day: "numeric" } : { timeStyle: "short", hourCycle: "h23" };
  return {
    width: element.clientWidth,
    height: HEIGHT,
    padding: [8, 6, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false, y: false }, sync: { key: "charts" } },
    scales: { y: { range: (_, __, max) => [0, Math.max((max ?? 0) * 1.1, 4)] } },
    axes: [
      {
        ...axis,
        size: 24,
        space: 60,
        incrs: seconds > 86_400 ? TICK_DAYS.map((days) => days * 86_400) : TICK_MINUTES.map((n) => n * 60),
        grid: { show: false },
        values: (_, times) => times.map((time) => new Date(time * 1000).toLocaleString([], stamp)),
      },
      {
        ...axis,
        size: 42,
        space: 28,
        incrs: Array.from({ length: 30 }, (_, index) => [1, 2, 5][index % 3] * 10 ** Math.floor(index / 3)),
        grid: { stroke: () => colour("--line"), width: 1 },
        values: (_, values) => values.map(compact),
      },
    ],
    series: [
      {},
      {
        stroke: () => colour("--series"),
        fill: () => `${colour("--series")}22`,
        width: 1.75,
        points: { show: false, filter: lonePoints, size: 4, fill: () => colour("--series") },
      },
    ],
    hooks: {
      setCursor: [(plot) => onPoint(plot.cursor.idx ?? null)],
      drawClear: [(plot) => shadeGaps(plot, colour("--gap"))],
    },
  };
}

/** A reading between two gaps has no line to show it. */
function lonePoints(plot: uPlot): number[] {
  const values = Array.from(plot.data[1]);
  return values.flatMap((value, at) =>
    value != null && (values[at - 1] ?? values[at + 1]) == null ? [at] : [],
  );
}

function shadeGaps({ ctx, bbox, data: [times, values], valToPos }: uPlot, colour: string) {
  const x = (at: number) => valToPos(times[Math.max(0, Math.min(at, times.length - 1))], "x", true);
  ctx.save();
  ctx.fillStyle = colour;
  for (let start = 0, end = 0; start < times.length; start = ++end) {
    while (end < times.length && values[end] == null) end++;
    if (end > start) ctx.fillRect(x(start - 1), bbox.top, x(end) - x(start - 1), bbox.height);
  }
  ctx.restore();
}
