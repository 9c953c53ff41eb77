import functools
import gc
import logging

import pytest
from torch.onnx._internal.exporter._registration import ONNXRegistry

_operators = functools.cache(ONNXRegistry.from_torchlib)


@pytest.fixture(autouse=True)
def quicker_exporter(monkeypatch):
    """The exporter would build its table of operators again in each test, which takes most of a second."""
    monkeypatch.setattr(ONNXRegistry, "from_torchlib", staticmethod(_operators))
    # torch writes a detailed trace if this logger has a handler. pytest adds one unless it propagates.
    trace = logging.getLogger("torch.__trace")
    monkeypatch.setattr(trace, "handlers", [])
    monkeypatch.setattr(trace, "propagate", True)
    thresholds = gc.get_threshold()
    gc.set_threshold(100_000)  # it makes so many objects that collections would take an eighth of the time
    yield
    gc.set_threshold(*thresholds)
