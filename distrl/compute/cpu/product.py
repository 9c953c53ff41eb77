"""`product.hpp` and `sparse.hpp` as one operator that a native build can call.

torch leaves products to Intel's MKL, which skips no zeros. On AMD it also keeps to AVX2, and shares small
products badly among threads.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distrl.core.processor import is_amd

_LARGEST_SIDE = 1024  # of the weights. The kernel has no blocking for the outer caches

_SHIM = """
AOTITorchError aoti_torch_cpu_product(AtenTensorHandle a, AtenTensorHandle b, AtenTensorHandle* c) {
  int64_t *a_sizes, *b_sizes;
  const auto read = [](AtenTensorHandle tensor, int64_t** sizes) {
    void* data;
    int64_t* strides;
    aoti_torch_get_data_ptr(tensor, &data);
    aoti_torch_get_sizes(tensor, sizes);
    aoti_torch_get_strides(tensor, &strides);
    return distrl::Matrix{(const float*)data, strides[0], strides[1]};
  };
  const auto left = read(a, &a_sizes), right = read(b, &b_sizes);
  const int64_t sizes[] = {a_sizes[0], b_sizes[1]}, strides[] = {b_sizes[1], 1};
  const auto error = aoti_torch_empty_strided(
      2, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, c);
  if (error) return error;
  void* result;
  aoti_torch_get_data_ptr(*c, &result);
  if (distrl::sparse::pays(left, sizes[0], a_sizes[1], sizes[1]))
    distrl::sparse::product(left, right, (float*)result, sizes[0], a_sizes[1], sizes[1], %(threads)d);
  else if (%(is_amd)d)
    distrl::product(left, right, (float*)result, sizes[0], a_sizes[1], sizes[1], %(threads)d);
  else return aoti_torch_cpu_mm_out(*c, a, b);
  return 0;
}"""

_library = torch.library.Library("distrl", "DEF")
_library.define("product(Tensor a, Tensor b) -> Tensor", tags=[torch.Tag.flexible_layout])
_library.impl("product", torch.mm, "CPU")
_library.impl("product", lambda a, b: a.new_empty(a.shape[0], b.shape[1]), "Meta")


def product(a: Tensor, b: Tensor) -> Tensor:
    """[row, term] @ [term, column]"""
    smallest, middle, _ = sorted([*a.shape, b.shape[1]])
    suits = a.dtype == torch.float32 and smallest > 0 and middle <= _LARGEST_SIDE
    result: Tensor = torch.ops.distrl.product(a, b) if suits else torch.mm(a, b)
    return result


def has_wide_vectors() -> bool:
    """The kernels are laid out for their registers."""
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


def kernel_source() -> str:
    return "".join(Path(__file__).with_name(name).read_text() for name in ("product.hpp", "sparse.hpp"))


def shims(threads: int) -> dict[Any, list[str]]:
    """Inductor pastes each text after the word `extern`, so whole definitions can stand for declarations."""
    texts = [f'"C++" {{\n{kernel_source()}}}', _SHIM % {"threads": threads, "is_amd": is_amd()}]
    return {torch.ops.distrl.product.default: texts}
