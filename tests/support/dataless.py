"""Stands in for a GPU with torch's `meta` device, which has no data, and counts copies to and from it."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Traffic(TorchDispatchMode):
    """Within it, an operation that mixes a host tensor with the device's fails, as it would on a GPU.

    So does one whose shape depends on data. A read-back gives zeros, or 1 for a single number, and is noted.
    A test can put other results for the next read-backs of tensors into `answers`.
    """

    def __init__(self):
        super().__init__()
        self.answers = []
        self.clear()

    def clear(self):
        self.uploads = []  # bytes of each copy to the device
        self.read_backs = []  # bytes of each copy from it
        self.written = []  # (operation, shape, dtype) of each tensor that the device wrote

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        target = kwargs.get("device")
        if func is aten._local_scalar_dense.default and args[0].is_meta:
            self.read_backs.append(args[0].nbytes)
            return torch.ones((), dtype=args[0].dtype).item()
        if func is aten._to_copy.default and target and target != args[0].device:
            (self.read_backs if args[0].is_meta else self.uploads).append(args[0].nbytes)
            if args[0].is_meta and self.answers:
                return self.answers.pop(0).view(args[0].shape)
            return torch.zeros_like(args[0], device=target, dtype=kwargs.get("dtype"))
        if func is aten.copy_.default and args[0].device != args[1].device:
            (self.read_backs if args[1].is_meta else self.uploads).append(args[1].nbytes)
            return args[0]
        if func is aten.lift_fresh.default and args[0].is_meta and args[0].dim():  # torch.tensor([...])
            self.uploads.append(args[0].nbytes)
        if any(one.is_meta for one in tensors) and any(one.is_cpu and one.dim() for one in tensors):
            raise AssertionError(f"{func} mixes a tensor on the host with one on the device")
        result = func(*args, **kwargs)
        if not func.is_view and "empty" not in str(func) and func is not aten._unsafe_view.default:
            made = [one for one in tree_leaves(result) if isinstance(one, torch.Tensor) and one.is_meta]
            self.written += [(str(func), one.shape, one.dtype) for one in made]
        return result
