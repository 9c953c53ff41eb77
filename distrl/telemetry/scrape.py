"""Reads a process's `/metrics` back into values."""

import contextlib
import http.client
import math
import socket
import threading
import urllib.parse
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from distrl.core.errors import InputError, RunError

_SECONDS = 10.0  # for a whole answer
_MOST_BYTES = 1 << 20


class EndpointClosed(RunError):
    """The connection was refused."""


@dataclass(frozen=True)
class Endpoint:
    url: str

    @staticmethod
    def parse(text: str) -> "Endpoint":
        """From a URL or HOST:PORT."""
        with contextlib.suppress(ValueError):
            parts = urllib.parse.urlsplit(text if "://" in text else f"http://{text}")
            is_plain = text.isascii() and text.isprintable() and not {" ", "@"} & set(text)
            if is_plain and parts.scheme == "http" and parts.hostname and parts.port:
                # A server that listens everywhere is named by an address that cannot be dialled.
                host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(parts.hostname, parts.hostname)
                host = f"[{host}]" if ":" in host else host
                return Endpoint(f"http://{host}:{parts.port}{parts.path.rstrip('/') or '/metrics'}")
        raise InputError(
            "That is neither a directory nor the address of a learner's metrics. Give a run_dir, HOST:PORT "
            "or http://HOST:PORT/metrics."
        )

    def metric_values(self) -> dict[str, float]:
        """By the names in metrics.jsonl."""
        status, body = self._get("metrics")
        if status == 403:
            raise RunError(
                f"{self.url} answers only the user who started it. To share it, give that run a metrics_port."
            )
        try:
            if status != 200:
                raise ValueError(status)
            families = list(text_string_to_metric_families(body.decode()))
        except (ValueError, LookupError):
            raise self._not_distrl(f"HTTP status {status}" if status != 200 else "other text") from None
        if families and not any(family.name.startswith("distrl_") for family in families):
            raise self._not_distrl("another program's metrics")
        return {
            "/".join([family.name.removeprefix("distrl_"), *sample.labels.values()]): sample.value
            for family in families
            for sample in family.samples
            if math.isfinite(sample.value)
        }

    def is_stuck(self) -> bool:
        return self._get("healthz")[0] == 503

    def _get(self, page: str) -> tuple[int, bytes]:
        """With http.client, which follows neither redirects nor the environment's proxies."""
        parts = urllib.parse.urlsplit(self.url)
        path = parts.path if page == "metrics" else f"{parts.path.rpartition('/')[0]}/{page}"
        try:
            with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=_SECONDS)) as connection:
                connection.request("GET", path)
                # The socket's own timeout starts anew with each byte.
                is_late = threading.Event()
                timer = threading.Timer(_SECONDS, _hang_up, [connection.sock, is_late])
                timer.start()
                try:
                    with connection.getresponse() as response:
                        body = response.read(_MOST_BYTES + 1)
                finally:
                    timer.cancel()
                    if is_late.is_set():
                        raise TimeoutError
        except ConnectionRefusedError:
            raise EndpointClosed(
                f"Nothing listens at {self.url}. The learner has ended, or its metrics_host is another."
            ) from None
        except TimeoutError:
            raise RunError(
                f"{self.url} did not answer in {_SECONDS:g} s. The learner is frozen, or the link is cut."
            ) from None
        except (OSError, UnicodeError) as error:
            raise RunError(f"Cannot read {self.url}: {error}. Is that the learner's metrics_port?") from None
        except http.client.HTTPException:
            raise self._not_distrl("no whole HTTP answer") from None
        if len(body) > _MOST_BYTES:
            raise self._not_distrl(f"more than {_MOST_BYTES >> 20} MiB")
        return response.status, body

    def _not_distrl(self, found: str) -> InputError:
        return InputError(f"{self.url} gives {found}. Give the metrics address that the learner printed.")


def _hang_up(connected: socket.socket, is_late: threading.Event) -> None:
    is_late.set()  # first, or what was read so far could pass for the whole answer
    with contextlib.suppress(OSError):
        connected.shutdown(socket.SHUT_RDWR)
