"""What the exported forms of connectors and views share. Importing it imports torch."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def joined(pieces: Sequence[Tensor]) -> Tensor:
    """Each [row, ...] -> float32 [row, value]"""
    return torch.cat([piece.reshape(piece.shape[0], -1).float() for piece in pieces], 1)


def one_hot(values: Tensor, choices: Sequence[int], starts: Sequence[int] = ()) -> Tensor:
    """values [row, ...] with an element for each of `choices` -> float32 [row, sum of choices]"""
    element = torch.tensor(np.repeat(np.arange(len(choices)), choices))
    ranges = zip(starts or [0] * len(choices), choices, strict=True)
    meant = torch.tensor(np.concatenate([start + np.arange(size) for start, size in ranges]))
    return (values.reshape(-1, len(choices)).long().index_select(1, element) == meant).float()
