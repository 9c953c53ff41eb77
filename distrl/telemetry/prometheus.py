"""The endpoints `/metrics`, `/healthz` and `/readyz`."""

import contextlib
import io
import ipaddress
import math
import os
import socket
import socketserver
import struct
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from distrl.core import heartbeat
from distrl.core.errors import InputError
from distrl.core.machine import resident_bytes
from distrl.telemetry.catalog import Metric, MetricValues

MAX_CLIENTS = 128  # a newer one ends the oldest, so that silent ones cannot keep a probe out
_MAX_REQUEST_BYTES = 16 << 10
_ESTABLISHED = "01"  # a socket that its process has closed is listed as root's
_TABLES = {
    socket.AF_INET: [("tcp", socket.AF_INET, ""), ("tcp6", socket.AF_INET6, "::ffff:")],
    socket.AF_INET6: [("tcp6", socket.AF_INET6, "")],
}


class _RequestHandler(MetricsHandler):
    server: "_HttpServer"
    timeout = 10  # a client that says nothing must not keep a thread

    def handle(self) -> None:
        request = b""
        with self.rfile:
            while (line := self.rfile.readline(_MAX_REQUEST_BYTES - len(request))).strip():
                request += line
        self.rfile = io.BytesIO(request)
        super().handle()

    def do_GET(self) -> None:
        exporter, path = self.server.exporter, self.path.partition("?")[0]
        if self.server.is_private and peer_user(self.connection) not in (os.geteuid(), 0):
            self.send_error(
                HTTPStatus.FORBIDDEN, explain="Only a metrics port that was set serves other users"
            )
        elif path == "/healthz":
            silence = heartbeat.silent_seconds()
            self._answer(
                silence < exporter.stall_seconds, f"The loop has made no progress for {silence:.0f} s."
            )
        elif path == "/readyz":
            self._answer(exporter.is_ready, "Not ready.")
        else:
            super().do_GET()

    def _answer(self, is_ok: bool, problem: str) -> None:
        self.send_response(HTTPStatus.OK if is_ok else HTTPStatus.SERVICE_UNAVAILABLE)
        self.send_header("Content-Type", "text/plain")
        self.end_headers()
        self.wfile.write(f"{'ok' if is_ok else problem}\n".encode())


class _HttpServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = MAX_CLIENTS

    def __init__(self, exporter: "Exporter", host: str, port: int) -> None:
        self.exporter = exporter
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._clients: deque[socket.socket] = deque()
        registry = CollectorRegistry()
        registry.register(exporter)
        super().__init__((host, port), _RequestHandler.factory(registry))
        # Nobody has asked for a free port on loopback to be shared. Only Linux says who connects.
        is_loopback = ipaddress.ip_address(self.socket.getsockname()[0]).is_loopback
        self.is_private = port == 0 and is_loopback and sys.platform == "linux"

    def server_bind(self) -> None:
        """On Windows, SO_REUSEADDR would let another process take the port while it is in use."""
        option = getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)
        self.socket.setsockopt(socket.SOL_SOCKET, option, 1)
        super().server_bind()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._clients.append(request)
        if len(self._clients) > MAX_CLIENTS:
            with contextlib.suppress(OSError):  # it has usually ended long ago
                self._clients.popleft().shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def handle_error(self, request: object, client_address: object) -> None:
        """A scraper that hangs up is not worth a traceback in the run's log."""


class Exporter(Collector):
    """Serves `metric_values`. Assign a new dict to change them: another thread reads them."""

    def __init__(self, catalog: Mapping[str, Metric], host: str, port: int | None) -> None:
        self.metric_values: MetricValues = {}
        self.is_ready, self.stall_seconds = False, math.inf
        self.url: str | None = None
        self._catalog = catalog
        self._server: _HttpServer | None = None
        if port is not None:
            self._serve(host, port)

    def collect(self) -> Iterator[Family]:
        families: dict[str, CounterMetricFamily | GaugeMetricFamily] = {}
        for key, value in self.metric_values.items():
            if value is None:
                continue
            name, _, label = key.partition("/")
            metric = self._catalog[name]
            if name not in families:
                kind = CounterMetricFamily if metric.is_counter else GaugeMetricFamily
                labels = [metric.label] if metric.label else []
                families[name] = kind(f"distrl_{name}", metric.meaning, labels=labels)
            families[name].add_metric([label] if metric.label else [], value)
        yield from families.values()
        if resident := resident_bytes():
            yield GaugeMetricFamily("distrl_resident_memory_bytes", "This process's memory.", resident)

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def _serve(self, host: str, port: int) -> None:
        url_host = f"[{host}]" if ":" in host else host
        try:
            self._server = _HttpServer(self, host, port)
        except (OSError, TypeError) as error:
            raise InputError(
                f"Cannot serve metrics on {url_host}:{port}: {error}. Choose another metrics_port, or 0 for "
                "any free one."
            ) from None
        self.url = f"http://{url_host}:{self._server.server_address[1]}/metrics"
        # The interval is how long `close` can take.
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()


def peer_user(connection: socket.socket) -> int | None:
    """The user at the other end, on Linux. An IPv6 socket may also connect to an IPv4 address."""
    ends = connection.getpeername(), connection.getsockname()
    for name, family, prefix in _TABLES[connection.family]:
        wanted = [*(_as_listed(family, (prefix + end[0], end[1])) for end in ends), _ESTABLISHED]
        with contextlib.suppress(FileNotFoundError), open(f"/proc/net/{name}") as table:  # IPv6 may be off
            for fields in map(str.split, table):
                if fields[1:4] == wanted:
                    return int(fields[7])
    return None


def _as_listed(family: int, address: Any) -> str:
    words = struct.iter_unpack("=I", socket.inet_pton(family, address[0]))
    return "".join(f"{word:08X}" for (word,) in words) + f":{address[1]:04X}"
