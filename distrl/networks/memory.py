"""An LSTM that starts again where an episode does."""

import torch
from torch import Tensor, nn

from distrl.networks.initializers import initialized
from distrl.networks.settings import NetworkSettings


class LSTM(nn.Module):
    """Its state is [sequence, 2 * size]: the output, then the cell. The gates are in torch's order."""

    def __init__(self, inputs: int, settings: NetworkSettings) -> None:
        super().__init__()
        size = settings.memory
        self.input = initialized(nn.Linear(inputs, 4 * size), settings.initializer, 1.0)
        self.recurrent = initialized(nn.Linear(size, 4 * size, bias=False), "orthogonal", 1.0)
        nn.init.ones_(self.input.bias[size : 2 * size])  # at first it forgets little

    def forward(self, inputs: Tensor, state: Tensor, continues: Tensor | None) -> tuple[Tensor, Tensor]:
        """inputs [time * sequence, feature] -> outputs [time * sequence, size], and the last state.

        continues [time * sequence] is 0 at an episode's first step. `state` is right for time 0 as it is.
        """
        output, cell = state.chunk(2, 1)
        outputs, sequences = [], state.shape[0]  # `len` would fix an exported file's batch size
        steps, gates = inputs.shape[0] // sequences, self.input(inputs)
        # The ONNX exporter fails on a split into one piece.
        for t, projected in enumerate(gates.chunk(steps) if steps > 1 else [gates]):
            if t and continues is not None:
                keep = continues[t * sequences : (t + 1) * sequences, None]
                output, cell = output * keep, cell * keep
            admit, retain, candidate, emit = (projected + self.recurrent(output)).chunk(4, 1)
            cell = retain.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
            output = emit.sigmoid() * cell.tanh()
            outputs.append(output)
        return torch.cat(outputs), torch.cat([output, cell], 1)
