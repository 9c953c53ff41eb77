import http.client
from contextlib import closing

import pytest
from commands import free_port, scrape, wait_until

from distrl.core import pulse
from distrl.core.errors import InputError
from distrl.telemetry.catalog import LEARNER_METRICS
from distrl.telemetry.prometheus import Exporter


def test_a_users_text_stays_a_label_value():
    port, name = free_port(), 'a/b"} 1\nfake 2'
    with closing(Exporter(LEARNER_METRICS, "127.0.0.1", port)) as exporter:
        exporter.figures = {"env_steps": 7, "mean_return": None, f"env_info/{name}": 0.5}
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
        pulse.beat()
        assert (probe("/healthz"), probe("/readyz")) == (200, 503)
        exporter.is_ready, exporter.stall_seconds = True, 0.1
        wait_until(lambda: probe("/healthz") == 503)
        pulse.rest()
        assert (probe("/healthz"), probe("/readyz")) == (200, 200)
