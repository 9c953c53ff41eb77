import functools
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
