"""What each private interface in distrl/compute/torch_internals.py gains over the supported form.

    python -m benchmarks.torch_internals

Times are CPU time on one thread: the median of 15 rounds, in which the forms alternate.
"""

import statistics
import time
from functools import partial
from unittest import mock

import numpy as np
import torch

from distrl.compute.cuda.step import _as_module
from distrl.compute.optimizer import Trainer
from distrl.core.specs import Column
from distrl.core.views import Inputs
from distrl.networks.layers import MLP
from distrl.networks.settings import NetworkSettings
from distrl.networks.torch_acting import CpuTower
from distrl.networks.tower import frozen_tower


def compare(title, forms, calls):
    seconds = {name: [] for name in forms}
    for _ in range(15):
        for name, form in forms.items():
            start = time.process_time()
            for _ in range(calls):
                form()
            seconds[name].append((time.process_time() - start) / calls)
    medians = (f"{name} {statistics.median(own) * 1e3:.2f} ms" for name, own in seconds.items())
    print(f"{title}: {', '.join(medians)}")


def gradient_step(mode):
    """Of a regression with two hidden layers of 64, on 256 rows."""
    network, x, y = MLP((4, 64, 64, 2), NetworkSettings(), 1.0), torch.randn(256, 4), torch.randn(256, 2)

    def loss():
        error = (network(x) - y).square().mean()
        return error, error[None]

    return Trainer(network, loss, (), 0.5, mode).step


def steps():
    forms = {mode: gradient_step(mode) for mode in ("eager", "traced", "native")}
    start = time.process_time()
    forms["traced"]()
    print(f"First step, recorded and traced: {time.process_time() - start:.2f} s")
    forms["native"]()
    recorded = forms["traced"]._step
    forms["torch.fx"] = torch.no_grad()(partial(_as_module(recorded._program).forward, *recorded._tensors))
    compare("Gradient step", forms, 30)


def towers():
    columns = {"obs": Column((84, 84, 4), "uint8", kind="image")}
    settings = NetworkSettings(encoder="nature_cnn", activation="relu", encoder_width=512, hidden=())
    for dtype in (torch.float32, torch.bfloat16):
        tower = partial(frozen_tower, Inputs(columns, columns), 6, settings, dtype=dtype)
        for rows in (1, 8):
            forms = {"packed": CpuTower(tower())}
            with mock.patch("distrl.compute.torch_internals.NEWEST_TORCH", (0, 0)):
                forms["plain"] = CpuTower(tower())
            images = {"obs": np.random.default_rng(0).integers(256, size=(rows, 84, 84, 4), dtype=np.uint8)}
            calls = {name: partial(form, images, None) for name, form in forms.items()}
            compare(f"nature_cnn in {dtype}, batch of {rows}", calls, 8)


def recording_with_dynamo():
    start = time.process_time()
    from torch.fx.experimental.proxy_tensor import make_fx

    make_fx(torch.exp)(torch.ones(1))
    print(f"First call of make_fx, which imports Dynamo: {time.process_time() - start:.2f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    steps()
    towers()
    recording_with_dynamo()
