// Sends one of each signal with Node's OpenTelemetry SDK, as the OTEL_* variables say.
const { OTLPLogExporter } = require("@opentelemetry/exporter-logs-otlp-http");
const { OTLPMetricExporter } = require("@opentelemetry/exporter-metrics-otlp-http");
const { OTLPTraceExporter } = require("@opentelemetry/exporter-trace-otlp-http");
const { LoggerProvider, SimpleLogRecordProcessor } = require("@opentelemetry/sdk-logs");
const { MeterProvider, PeriodicExportingMetricReader } = require("@opentelemetry/sdk-metrics");
const { SimpleSpanProcessor, TracerProvider } = require("@opentelemetry/sdk-trace");

const name = process.argv[2];
const logs = new LoggerProvider({ processors: [new SimpleLogRecordProcessor({ exporter: new OTLPLogExporter() })] });
const meters = new MeterProvider({
  readers: [new PeriodicExportingMetricReader({ exporter: new OTLPMetricExporter() })],
});
const traces = new TracerProvider({ spanProcessors: [new SimpleSpanProcessor({ exporter: new OTLPTraceExporter() })] });

logs.getLogger("shop").emit({ body: `${name} ${"😀".slice(0, 1)}`, attributes: { order: 7 } });
meters.getMeter("shop").createHistogram(name).record(7, { route: "/" });
const span = traces.getTracer("shop").startSpan(name);
span.end();
Promise.all([logs, meters, traces].map((provider) => provider.shutdown())).then(() =>
  console.log(span.spanContext().traceId),
);
