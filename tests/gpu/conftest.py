import os

import pytest
import torch


@pytest.fixture
def gpu():
    """`DISTRL_TEST_DEVICE=cpu` runs these tests against a CPU, which shows only that they are well formed."""
    name = os.environ.get("DISTRL_TEST_DEVICE", "cuda")
    if name != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # so that results can equal a CPU's
        yield name
