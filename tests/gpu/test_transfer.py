from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from distrl.compute.transfer import Uploader, download


def test_arrays_from_another_thread_arrive_whole_while_the_device_is_busy(gpu):
    upload, rng = Uploader(torch.device(gpu)), np.random.default_rng(0)
    batches = [
        {"frames": rng.integers(256, size=(n, 84, 84), dtype=np.uint8), "flags": rng.random(n) < 0.5}
        for n in rng.integers(1, 300, 40)
    ]
    busy, returned = torch.ones(512, 512, device=gpu), []
    with ThreadPoolExecutor(1) as thread:
        for begun in thread.map(upload.start, batches):
            busy = (busy @ busy).clamp(max=1)
            returned.append({name: download(tensor.clone()) for name, tensor in begun.tensors().items()})
    np.testing.assert_equal([{name: wait() for name, wait in one.items()} for one in returned], batches)
