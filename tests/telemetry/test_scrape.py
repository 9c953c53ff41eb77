import contextlib
import socket
import threading
from contextlib import closing

import pytest
from commands import PATIENCE

from distrl.core.errors import InputError, RunError
from distrl.telemetry import scrape
from distrl.telemetry.catalog import LEARNER_METRICS
from distrl.telemetry.prometheus import Exporter
from distrl.telemetry.scrape import Endpoint, EndpointClosed

OK = b"HTTP/1.0 200 OK\r\n\r\n"


@contextlib.contextmanager
def answering(answer, then_drips=False):
    """A server for one request."""
    done = threading.Event()

    def serve():
        with contextlib.suppress(OSError), server.accept()[0] as client:
            client.recv(4096)
            client.sendall(answer)
            while then_drips and not done.wait(0.01):
                client.sendall(b"#")

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield Endpoint.parse(f"127.0.0.1:{server.getsockname()[1]}")
        finally:
            done.set()
            thread.join()


def test_figures_come_back_under_their_own_names_and_past_any_proxy(monkeypatch):
    figures = {"env_steps": 2**40 + 1, "phase_seconds/wait": 0.25, 'env_info/a/"b"\n': -1.5}
    with closing(Exporter(LEARNER_METRICS, "127.0.0.1", 0)) as exporter, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "")
        exporter.metric_values = figures | {"mean_return": float("nan"), "policy_lag": None}
        read = Endpoint.parse(exporter.url).metric_values()
    read.pop("resident_memory_bytes", None)
    assert read == figures


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("learner:9100", "http://learner:9100/metrics"),
        ("http://learner:9100/", "http://learner:9100/metrics"),
        ("http://gateway:80/run-1/metrics", "http://gateway:80/run-1/metrics"),
        ("http://0.0.0.0:9100/metrics", "http://127.0.0.1:9100/metrics"),
        ("[::]:9100", "http://[::1]:9100/metrics"),
    ],
)
def test_an_address_may_be_given_in_short(text, url):
    assert Endpoint.parse(text).url == url


@pytest.mark.parametrize(
    "text",
    ["", "runs/typo", "9100", ":9100", "a:0", "a:99999", "a:b", "[::1:9", "a b:1", "é:1", "tcp://a:5555"],
)
def test_what_is_no_address_is_refused_with_the_forms_that_are(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        Endpoint.parse(text)


def test_a_password_in_an_address_is_refused_and_not_repeated():
    with pytest.raises(InputError) as refused:
        Endpoint.parse("http://me:hunter2@learner:9100")
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    ("answer", "found"),
    [
        pytest.param(OK + b"<html>It works!</html>", "other text", id="page"),
        pytest.param(OK + b"\xff\xfe", "other text", id="binary"),
        pytest.param(OK + b"go_goroutines 7\n", "another program's metrics", id="exporter"),
        pytest.param(b"HTTP/1.0 302 Found\r\nLocation: /elsewhere\r\n\r\n", "HTTP status 302", id="redirect"),
        pytest.param(OK + b"#" * (2 << 20), "more than 1 MiB", id="flood"),
        pytest.param(b"\xff\0\0\0\0\0\0\0\x01\x7f", "no whole HTTP answer", id="zeromq"),
    ],
)
def test_another_server_is_named_for_what_it_gives(answer, found):
    with answering(answer) as endpoint, pytest.raises(InputError, match=f"{endpoint.url} gives {found}"):
        endpoint.metric_values()


@pytest.mark.parametrize("start", [b"", OK])
def test_an_answer_that_never_ends_is_given_up(start, monkeypatch):
    monkeypatch.setattr(scrape, "_SECONDS", 0.1)
    with answering(start, then_drips=True) as endpoint, pytest.raises(RunError, match="did not answer"):
        endpoint.metric_values()


def test_a_closed_port_is_told_from_other_failures():
    with socket.socket() as deaf, pytest.raises(EndpointClosed):
        deaf.bind(("127.0.0.1", 0))
        Endpoint.parse(f"127.0.0.1:{deaf.getsockname()[1]}").metric_values()
