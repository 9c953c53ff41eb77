"""`python -m meetings RANK CASES`: one of two ranks, which meet once for each case in the JSON list.

A case holds variables, and may hold `insecure` and a `fault` of rank 1. Each meeting prints a line of JSON.
"""

import json
import os
import sys
from contextlib import closing
from unittest import mock

import torch
from ranks import listeners

from distrl.compute.group import DistributedRanks
from distrl.compute.rank_network import RankNetwork
from distrl.core.errors import DistrlError


def misbehave(group, fault):
    if isinstance(fault, int):  # a length, and nothing after it
        heads = torch.zeros(2, 6, dtype=torch.int64)
        heads[1, 0] = fault
        group._arrays.allreduce(heads).wait()
    else:
        group._exchange(fault["text"].encode(), status=fault["status"])


def meet(insecure, fault):
    with closing(DistributedRanks("cpu", 300, insecure)) as group:
        if fault:
            return misbehave(group, fault) if group.rank else group.gather({})
        listening = listeners(os.getpid())
        port = int(os.environ["MASTER_PORT"])
        links = sorted({host for host, number in listening if number != port})
        return {
            "sum": group.sum(torch.tensor(group.rank + 1.0)).item(),
            "store": [host for host, number in listening if number == port],
            "links": links,
            "nccl": RankNetwork(os.environ).nccl_variables(links[0], insecure),
        }


if __name__ == "__main__":
    for case in json.loads(sys.argv[2]):
        insecure, fault = case.pop("insecure", False), case.pop("fault", None)
        with mock.patch.dict(os.environ, {"RANK": sys.argv[1], "WORLD_SIZE": "2"} | case):
            try:
                print(json.dumps(meet(insecure, fault)), flush=True)
            except DistrlError as error:
                print(json.dumps([error.exit_status, str(error)]), flush=True)
