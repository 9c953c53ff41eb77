import contextlib
import http.client
import socket
from contextlib import ExitStack, closing

import pytest
from commands import free_port, scrape, wait_until
from other_user import as_other_user, get, needs_root
from raw_peer import dial

from distrl.core import heartbeat
from distrl.core.errors import InputError
from distrl.telemetry.catalog import LEARNER_METRICS
from distrl.telemetry.prometheus import MAX_CLIENTS, Exporter


def test_a_users_text_stays_a_label_value():
    port, name = free_port(), 'a/b"} 1\nfake 2'
    with closing(Exporter(LEARNER_METRICS, "127.0.0.1", port)) as exporter:
        exporter.metric_values = {"env_steps": 7, "mean_return": None, f"env_info/{name}": 0.5}
        samples = scrape(port)
        samples.pop("distrl_resident_memory_bytes", None)
        assert samples == {"distrl_env_steps_total": 7, f"distrl_env_info/{name}": 0.5}
        with pytest.raises(InputError, match="metrics_port"):
            Exporter(LEARNER_METRICS, "127.0.0.1", port)


def test_the_probes_follow_the_loop():
    port = free_port()

    def probe(path):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status

    with closing(Exporter(LEARNER_METRICS, "127.0.0.1", port)) as exporter:
        heartbeat.beat()
        assert (probe("/healthz"), probe("/readyz")) == (200, 503)
        exporter.is_ready, exporter.stall_seconds = True, 0.1
        wait_until(lambda: probe("/healthz") == 503)
        heartbeat.pause()
        assert (probe("/healthz"), probe("/readyz")) == (200, 200)


@pytest.mark.slow
@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_other_users_read_the_metrics_only_on_a_port_that_was_chosen(commands, host):
    if host == "::1" and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    for port, status in ((0, "403"), (free_port(), "200")):
        with closing(Exporter(LEARNER_METRICS, host, port)) as exporter:
            assert as_other_user(commands, "get", address := exporter.url.split("/")[2]) == status
            assert get(address) == 200


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_the_runs_own_user_reads_the_metrics_through_a_dual_stack_socket():
    with closing(Exporter(LEARNER_METRICS, "127.0.0.1", 0)) as exporter:
        assert get(exporter.url.split("/")[2].replace("127.0.0.1", "[::ffff:127.0.0.1]")) == 200


def test_on_windows_the_port_is_exclusive_and_elsewhere_it_can_be_taken_again_at_once(monkeypatch):
    def options(exporter):
        listener = exporter._server.socket
        return [bool(listener.getsockopt(socket.SOL_SOCKET, one)) for one in (socket.SO_REUSEADDR, stand_in)]

    port, stand_in = free_port(), socket.SO_KEEPALIVE
    for _ in range(2):
        with closing(Exporter(LEARNER_METRICS, "127.0.0.1", port)) as exporter:
            assert get(f"127.0.0.1:{port}") == 200
            assert options(exporter) == [True, False]
    monkeypatch.setattr(socket, "SO_EXCLUSIVEADDRUSE", stand_in, raising=False)
    with closing(Exporter(LEARNER_METRICS, "127.0.0.1", 0)) as exporter:
        assert options(exporter) == [False, True]


def test_long_requests_and_silent_clients_are_not_kept():
    port = free_port()
    with closing(Exporter(LEARNER_METRICS, "127.0.0.1", port)), ExitStack() as stack:
        first, *_ = (stack.enter_context(dial(("127.0.0.1", port), b"GET")) for _ in range(MAX_CLIENTS + 1))
        first.settimeout(5)  # before the server's own timeout
        with contextlib.suppress(ConnectionError):
            assert not first.recv(1)
        endless = stack.enter_context(dial(("127.0.0.1", port), b"GET /readyz HTTP/1.0\r\n"))
        endless.sendall(b"A: " + b"a" * 20_000)
        assert endless.recv(12) == b"HTTP/1.0 503"
