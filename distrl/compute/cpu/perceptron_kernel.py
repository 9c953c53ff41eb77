"""`perceptron.hpp` as operators that a native build calls in place of a perceptron's two passes."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distrl.compute.cpu.rewrites import TANH_LIMIT, TANH_P, TANH_Q
from distrl.compute.perceptron import BACKWARD, FORWARD, MOST_LAYERS, MOST_WIDTH

_CONSTANTS = {
    "MOST_LAYERS": MOST_LAYERS,
    "MOST_WIDTH": MOST_WIDTH,
    "TANH_LIMIT": f"{TANH_LIMIT}f",
    "TANH_P": ", ".join(f"{one}f" for one in TANH_P),
    "TANH_Q": ", ".join(f"{one}f" for one in TANH_Q),
}

_READERS = """
namespace distrl::perceptron {
inline float* data(AtenTensorHandle tensor) {
  void* result;
  aoti_torch_get_data_ptr(tensor, &result);
  return (float*)result;
}
inline long side(AtenTensorHandle tensor, int axis) {
  int64_t* sizes;
  aoti_torch_get_sizes(tensor, &sizes);
  return sizes[axis];
}
inline Network network(const AtenTensorHandle* parameters, int64_t count, bool is_relu) {
  Network net{{}, count / 2 - 1, is_relu};
  for (Layer* layer = net.layers; layer <= net.layers + net.last; layer++, parameters += 2)
    *layer = {side(parameters[0], 1), side(parameters[0], 0), data(parameters[0]), data(parameters[1])};
  return net;
}
inline AOTITorchError allocate(int64_t size, AtenTensorHandle* result) {
  const int64_t stride = 1;
  return aoti_torch_empty_strided(
      1, &size, &stride, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, result);
}
}"""

_FORWARD_SHIM = """
AOTITorchError aoti_torch_cpu_perceptron_forward(
    AtenTensorHandle x, const AtenTensorHandle* parameters, int64_t count, int32_t is_relu,
    AtenTensorHandle* result) {
  using namespace distrl::perceptron;
  const Network net = network(parameters, count, is_relu);
  long rows = side(x, 0), places[kMostLayers + 1] = {};
  for (long l = 0; l <= net.last; l++) places[l + 1] = places[l] + rows * net.layers[l].outputs;
  if (const auto error = allocate(places[net.last + 1], result)) return error;
  float* outputs[kMostLayers];
  for (long l = 0; l <= net.last; l++) outputs[l] = data(*result) + places[l];
  forward(net, data(x), rows, outputs, %d);
  return 0;
}"""

_BACKWARD_SHIM = """
AOTITorchError aoti_torch_cpu_perceptron_backward(
    AtenTensorHandle gradient, const AtenTensorHandle* inputs, int64_t, const AtenTensorHandle* parameters,
    int64_t count, int32_t is_relu, AtenTensorHandle* result) {
  using namespace distrl::perceptron;
  const Network net = network(parameters, count, is_relu);
  const float* values[kMostLayers];
  long size = 0;
  for (long l = 0; l <= net.last; l++) {
    values[l] = data(inputs[l]);
    size += (net.layers[l].inputs + 1) * net.layers[l].outputs;
  }
  if (const auto error = allocate(size, result)) return error;
  backward(net, values, data(gradient), side(gradient, 0), data(*result), %d);
  return 0;
}"""


def _output_sizes(x: Tensor, parameters: Sequence[Tensor]) -> list[int]:
    return [len(x) * len(bias) for bias in parameters[1::2]]


# Each gives all of its results in one vector. They only ever run as C++.
_library = torch.library.Library("distrl", "FRAGMENT")
_library.define("perceptron_forward(Tensor x, Tensor[] parameters, bool is_relu) -> Tensor")
_library.define(
    "perceptron_backward(Tensor gradient, Tensor[] inputs, Tensor[] parameters, bool is_relu) -> Tensor"
)
_library.impl("perceptron_forward", lambda x, ones, _: x.new_empty(sum(_output_sizes(x, ones))), "Meta")
_library.impl("perceptron_backward", lambda g, _, ones, __: g.new_empty(sum(map(torch.numel, ones))), "Meta")


def _forward(x: Tensor, parameters: list[Tensor], activation: str) -> list[Tensor]:
    joined = torch.ops.distrl.perceptron_forward(x.contiguous(), parameters, activation == "relu")
    return [piece.view(len(x), -1) for piece in joined.split(_output_sizes(x, parameters))]


def _backward(
    gradient: Tensor, inputs: list[Tensor], parameters: list[Tensor], activation: str
) -> list[Tensor]:
    joined = torch.ops.distrl.perceptron_backward(
        gradient.contiguous(), [one.contiguous() for one in inputs], parameters, activation == "relu"
    )
    pieces = joined.split([one.numel() for one in parameters])
    return [piece.view_as(one) for piece, one in zip(pieces, parameters, strict=True)]


FUSIONS: dict[str, Callable[..., list[Tensor]]] = {FORWARD: _forward, BACKWARD: _backward}


def kernel_source() -> str:
    """It needs `product.hpp` before it."""
    constants = "".join(f"#define DISTRL_{name} {value}\n" for name, value in _CONSTANTS.items())
    return constants + Path(__file__).with_name("perceptron.hpp").read_text()


def shims(threads: int) -> dict[Any, list[str]]:
    shared = f'"C++" {{\n{kernel_source()}{_READERS}}}'
    return {
        torch.ops.distrl.perceptron_forward.default: [shared, _FORWARD_SHIM % threads],
        torch.ops.distrl.perceptron_backward.default: [_BACKWARD_SHIM % threads],
    }
