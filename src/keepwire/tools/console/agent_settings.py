"""What to tell each agent, so that it writes to the intake and loses nothing when it is refused.

docs/agents.md shows the same texts, and a test keeps them equal.
"""

from string import Template
from typing import NamedTuple
from urllib.parse import urlsplit


class AgentSettings(NamedTuple):
    name: str
    language: str
    text: str  # With the word TOKEN where the token goes.


_AGENTS = [
    AgentSettings(
        "vmagent",
        "sh",
        """\
vmagent -remoteWrite.url=$url/api/v1/write \\
  -remoteWrite.bearerToken=TOKEN -remoteWrite.maxDiskUsagePerURL=2GB
""",
    ),
    AgentSettings(
        "Prometheus",
        "yaml",
        """\
remote_write:
  - url: $url/api/v1/write
    authorization: { credentials: TOKEN }
    queue_config: { retry_on_http_429: true }
""",
    ),
    AgentSettings(
        "Pushgateway clients",
        "sh",
        """\
echo 'backup_seconds 42' | curl -u any:TOKEN --data-binary @- \\
  $url/metrics/job/backup/instance/db1
""",
    ),
    AgentSettings(
        "Vector",
        "yaml",
        """\
sinks:
  metrics:
    type: prometheus_remote_write
    inputs: [my_metrics]
    endpoint: $url/api/v1/write
    auth: { strategy: bearer, token: TOKEN }
  # Any one of the next three will do for logs.
  logs:
    type: http
    inputs: [my_logs]
    uri: $url/insert/jsonline?_msg_field=message&_time_field=timestamp&_stream_fields=host
    auth: { strategy: bearer, token: TOKEN }
    encoding: { codec: json }
    compression: zstd
    healthcheck: { uri: "$url/insert/jsonline" }
  logs_as_elasticsearch:
    type: elasticsearch
    inputs: [my_logs]
    endpoints: ["$url"]
    auth: { strategy: basic, user: any, password: TOKEN }
    query: { _stream_fields: host }
    compression: gzip
  logs_as_loki:
    type: loki
    inputs: [my_logs]
    endpoint: $url
    auth: { strategy: bearer, token: TOKEN }
    encoding: { codec: text }
    labels: { job: vector }
""",
    ),
    AgentSettings(
        "Fluent Bit",
        "ini",
        """\
[OUTPUT]
    Name             http
    Match            *
    Host             $host
    Port             $port
    tls              $tls
    URI              $path/insert/jsonline?_msg_field=log&_time_field=date&_stream_fields=stream
    Format           json_lines
    json_date_format iso8601
    Header           Authorization Bearer TOKEN
    Retry_Limit      no_limits
""",
    ),
    AgentSettings(
        "Alloy",
        "hcl",
        """\
loki.write "keepwire" {
  endpoint {
    url          = "$url/loki/api/v1/push"
    bearer_token = "TOKEN"
  }
}
""",
    ),
    AgentSettings(
        "Filebeat",
        "yaml",
        """\
output.elasticsearch:
  hosts: ["$scheme://$host:$port$path"]
  username: any
  password: TOKEN
  parameters: { _stream_fields: "host.name,log.file.path" }
  allow_older_versions: true
setup.ilm.enabled: false
setup.template.enabled: false
""",
    ),
    AgentSettings(
        "rsyslog",
        "text",
        """\
module(load="omelasticsearch")
template(name="keepwire" type="list" option.jsonf="on") {
  property(outname="@timestamp" name="timereported" dateFormat="rfc3339" format="jsonf")
  property(outname="host" name="hostname" format="jsonf")
  property(outname="program" name="programname" format="jsonf")
  property(outname="level" name="syslogseverity-text" format="jsonf")
  property(outname="message" name="msg" format="jsonf")
}
action(type="omelasticsearch" server="$scheme://$host:$port$path/streams/host,program"
  uid="any" pwd="TOKEN" template="keepwire" bulkmode="on"
  queue.type="linkedList" action.resumeRetryCount="-1")
""",
    ),
    AgentSettings(
        "OpenTelemetry SDKs",
        "sh",
        """\
OTEL_EXPORTER_OTLP_ENDPOINT=$url
OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf
OTEL_EXPORTER_OTLP_HEADERS=Authorization=Bearer%20TOKEN
""",
    ),
    AgentSettings(
        "OpenTelemetry Collector",
        "yaml",
        """\
exporters:
  otlp_http:
    endpoint: $url
    headers: { Authorization: Bearer TOKEN }
    retry_on_failure: { max_elapsed_time: 0s }
""",
    ),
]


def agent_settings(url: str) -> list[AgentSettings]:
    parts = urlsplit(url := url.rstrip("/"))
    is_tls, host = parts.scheme == "https", parts.hostname or ""
    values = {
        "url": url,
        "scheme": parts.scheme,
        "host": f"[{host}]" if ":" in host else host,
        "port": parts.port or (443 if is_tls else 80),
        "path": parts.path,
        "tls": "on" if is_tls else "off",
    }
    return [agent._replace(text=Template(agent.text).substitute(values)) for agent in _AGENTS]
