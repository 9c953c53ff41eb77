import gc
import time
from concurrent.futures import ThreadPoolExecutor

from distrl.core.modules import parse


def test_threads_can_parse_at_once():
    def nested(depth):
        return nested(depth - 1) if depth else parse(b"f(g(1))\n" * 1000)

    # A collection in the middle of building a tree lets the other thread run.
    gc.callbacks.append(lambda phase, info: time.sleep(1e-4))
    try:
        with ThreadPoolExecutor(2) as pool:
            trees = list(pool.map(nested, (0, 5, 10, 15)))
    finally:
        gc.callbacks.pop()
    assert [len(tree.body) for tree in trees] == [1000] * 4
