// The two passes of a narrow perceptron. Each tile of rows goes through all layers while it is in the first
// cache. Arrays are contiguous, and hidden widths are multiples of kLine.
#include "product.hpp"

namespace distrl::perceptron {

constexpr long kTile = 64, kMaxLayers = 5, kMaxWidth = 128;  // as in fusions.py

enum Activation { kTanh, kRelu, kElu };  // in the order of ACTIVATION_GRADIENTS there

struct Layer {
  Word inputs, outputs;
  const float *weight, *bias, *in;  // [output, input], [output], [row, input]
  float* out[2];  // forward: [row, output]; backward: the gradients of the weight and the bias
  long width() const { return (outputs + kLine - 1) / kLine * kLine; }
};

struct Network {
  Word rows, last, activation;  // the last layer has none
  const float* gradient;        // of its outputs
  Layer layers[kMaxLayers];
};

// c[rows, columns] = start + a[rows, terms] @ b[terms, columns]. The start's rows are `start_down` apart.
struct Sum {
  const float* start;
  long start_down;
  Matrix a;
  const float* b;
  float* c;
  long terms, columns;

  template <long rows, long vectors>
  void block(long row, long column) const {
    Vector sums[rows][vectors];
#pragma GCC unroll 32
    for (long n = 0; n < rows * vectors; n++)
      sums[n / vectors][n % vectors] =
          ((const Vector*)(start + (row + n / vectors) * start_down + column))[n % vectors];
    accumulate(sums, a.from(row, 0), b + column, columns, terms);
#pragma GCC unroll 32
    for (long n = 0; n < rows * vectors; n++)
      ((Vector*)(c + (row + n / vectors) * columns + column))[n % vectors] = sums[n / vectors][n % vectors];
  }

  // Returns the first column that is left.
  template <long height, long vectors>
  long strips(long rows, long column) const {
    for (; column + vectors * kLanes <= columns; column += vectors * kLanes) {
      long row = 0;
      for (; row + height <= rows; row += height) block<height, vectors>(row, column);
      for (; row + 2 <= rows; row += 2) block<2, vectors>(row, column);
      if (row < rows) block<1, vectors>(row, column);
    }
    return column;
  }

  [[gnu::noinline]] void run(long rows) const {
    if (kLanes == 16) strips<8, 1>(rows, strips<8, 2>(rows, strips<4, 4>(rows, 0)));
    else strips<6, 2>(rows, 0);
  }
};

// exp(x) - 1 below zero, to 2e-7, in half the instructions that the exact `exp` takes.
inline Vector elu(Vector x) {
  const float kRounder = 12582912;
  const Vector kept = x < -20 ? splat(-20) : x, shifted = kept * 1.44269504f + kRounder;
  const Vector r = kept - (shifted - kRounder) * 0.693147181f, power = (Vector)(((Integers)shifted + 127) << 23);
  const Vector rest = r + r * r * polynomial({1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f}, r);
  return x > 0 ? x : power * rest + (power - 1);
}

inline void activate(Word kind, float* values, long count) {
  for (Vector* x = (Vector*)values; x < (Vector*)(values + count); x++)
    *x = kind == kRelu ? relu(*x) : kind == kElu ? elu(*x) : tanh(*x);
}

// Takes a gradient back through the activation that gave `values`.
inline void gate(Word kind, float* gradient, const float* values, long count) {
  const Vector* y = (const Vector*)values;
  for (Vector* g = (Vector*)gradient; g < (Vector*)(gradient + count); g++, y++)
    *g = kind == kRelu ? relu_backward(*g, *y) : kind == kElu ? (*y > 0 ? *g : *g * (*y + 1)) : *g * (1 - *y * *y);
}

inline long tiles(long rows) { return (rows + kTile - 1) / kTile; }

inline void forward(const Network& net, long threads) {
  const long rows = net.rows;
  threads = least(threads, tiles(rows));
  long size = 0;
  for (long l = 0; l <= net.last; l++) size += (net.layers[l].inputs + 1) * net.layers[l].width();
  Scratch scratch(size);
  float* packed[kMaxLayers];  // the bias, and below it the weight's transpose
  for (long l = 0; l <= net.last; l++) {
    const Layer& layer = net.layers[l];
    const long width = layer.width();
    float* to = packed[l] = scratch.zeros((layer.inputs + 1) * width);
    for (long j = 0; j < layer.outputs; j++) {
      to[j] = layer.bias[j];
      for (long k = 0; k < layer.inputs; k++) to[(k + 1) * width + j] = layer.weight[j * layer.inputs + k];
    }
  }
  in_parallel(threads, [&](long part) {
    for (long tile = tiles(rows) * part / threads; tile < tiles(rows) * (part + 1) / threads; tile++) {
      alignas(64) float padded[kTile * kMaxWidth];
      const long top = tile * kTile, height = least(kTile, rows - top);
      for (long l = 0; l <= net.last; l++) {
        const Layer& layer = net.layers[l];
        const long ins = layer.inputs, outs = layer.outputs, width = layer.width();
        float *out = layer.out[0] + top * outs, *sums = l < net.last ? out : padded;
        Sum{packed[l], 0, {layer.in + top * ins, ins, 1}, packed[l] + width, sums, ins, width}.run(height);
        if (l < net.last) activate(net.activation, out, height * width);
        else
          for (long j = 0; j < outs; j++)
            for (long i = 0; i < height; i++) out[i * outs + j] = padded[i * width + j];
      }
    }
  });
}

// Each thread has fixed rows, so the sums can be repeated.
inline void backward(const Network& net, long threads) {
  const long rows = net.rows;
  threads = least(threads, tiles(rows));
  // Where each layer's sums lie in a thread's part: the bias's, and then the weight's. The first weight's are
  // transposed, because only its outputs are sure to fill vectors.
  long places[kMaxLayers + 1] = {};
  for (long l = 0; l <= net.last; l++)
    places[l + 1] = places[l] + net.layers[l].width() + net.layers[l].inputs * net.layers[l].outputs;
  const long size = places[net.last + 1];
  Scratch scratch((threads + 1) * size + kMaxWidth);
  float *const parts = scratch.zeros(threads * size), *const zeros = scratch.zeros(kMaxWidth);
  float* weights[kMaxLayers];
  for (long l = 1; l <= net.last; l++) {
    const long count = net.layers[l].inputs * net.layers[l].outputs;
    __builtin_memcpy(weights[l] = scratch.take(count), net.layers[l].weight, count * sizeof(float));
  }
  in_parallel(threads, [&](long part) {
    for (long tile = tiles(rows) * part / threads; tile < tiles(rows) * (part + 1) / threads; tile++) {
      alignas(64) float passed[2][kTile * kMaxWidth];
      const long top = tile * kTile, height = least(kTile, rows - top);
      const float one = 1, *g = net.gradient + top * net.layers[net.last].outputs;
      for (long l = net.last; l >= 0; l--) {
        const long ins = net.layers[l].inputs, outs = net.layers[l].outputs;
        const float* in = net.layers[l].in + top * ins;
        float *bias = parts + part * size + places[l], *weight = bias + net.layers[l].width();
        if (l < net.last) Sum{bias, 0, {&one, 0, 0}, g, bias, height, outs}.run(1);
        else
          for (long i = 0; i < height; i++)
            for (long j = 0; j < outs; j++) bias[j] += g[i * outs + j];
        if (l == 0) {
          Sum{weight, outs, {in, 1, ins}, g, weight, height, outs}.run(ins);
        } else {
          Sum{weight, ins, {g, 1, outs}, in, weight, height, ins}.run(outs);
          Sum{zeros, 0, {g, outs, 1}, weights[l], passed[l % 2], outs, ins}.run(height);
          gate(net.activation, passed[l % 2], in, height * ins);
          g = passed[l % 2];
        }
      }
    }
  });
  for (long part = 1; part < threads; part++)
    for (long n = 0; n < size; n += kLanes)
      *(Vector*)(parts + n) += *(const Vector*)(parts + part * size + n);
  for (long l = 0; l <= net.last; l++) {
    const long ins = net.layers[l].inputs, outs = net.layers[l].outputs;
    const float *bias = parts + places[l], *weight = bias + net.layers[l].width();
    float* const result = net.layers[l].out[0];
    if (l == 0)
      for (long j = 0; j < outs; j++)
        for (long k = 0; k < ins; k++) result[j * ins + k] = weight[k * outs + j];
    else __builtin_memcpy(result, weight, outs * ins * sizeof(float));
    __builtin_memcpy(net.layers[l].out[1], bias, outs * sizeof(float));
  }
}

KERNEL(perceptron, Network) { return forward(op, threads), true; }
KERNEL(perceptron_backward, Network) { return backward(op, threads), true; }

}  // namespace distrl::perceptron
