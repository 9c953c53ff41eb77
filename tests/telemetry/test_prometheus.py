from contextlib import closing

import pytest
from commands import free_port, scrape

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
