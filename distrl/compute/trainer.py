"""Gradient descent on any loss, with the whole step compiled."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from distrl.compute.optimizer import FlatOptimizer
from distrl.compute.step import CompiledStep
from distrl.core.interfaces import CompileMode
from distrl.core.ranks import WHOLE, Shard


class Trainer(FlatOptimizer):
    """Forward, backward, clip and Adam for `module`, as one `CompiledStep`.

    `loss(*data, *inputs)` calls the module, and returns the scalar to minimise and a vector of metrics
    to report. `data` are tensors that the caller refills in place; `inputs` are the arguments of `step`.
    """

    def __init__(
        self,
        module: nn.Module,
        loss: Callable[..., tuple[Tensor, Tensor]],
        data: Sequence[Tensor],
        max_grad_norm: float,
        mode: CompileMode,
        shard: Shard = WHOLE,
    ) -> None:
        super().__init__(module, max_grad_norm, shard=shard)
        self.step = CompiledStep(
            lambda _, *arguments: self.descend(lambda: loss(*arguments)), (self.vector, *data), mode
        )
