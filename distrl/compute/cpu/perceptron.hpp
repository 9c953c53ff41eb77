// The two passes of a narrow perceptron. Each tile of rows goes through all layers while it is in the first
// cache. Arrays are contiguous, and hidden widths are multiples of kLine. product.hpp must come before it.

#pragma GCC push_options
#pragma GCC optimize("O2", "fp-contract=fast")

namespace distrl::perceptron {

constexpr long kTile = 64, kMostLayers = DISTRL_MOST_LAYERS, kMostWidth = DISTRL_MOST_WIDTH;

struct Layer {
  long inputs, outputs;
  const float *weight, *bias;  // [output, input], [output]
  long width() const { return (outputs + kLine - 1) / kLine * kLine; }
};

struct Network {
  Layer layers[kMostLayers];
  long last;  // the index of the layer that has no activation
  bool is_relu;
};

// Zeros, in pieces that start at lines of the cache.
struct Scratch {
  explicit Scratch(long size)
      : whole(new float[size + kLine]()), next(whole + -(__UINTPTR_TYPE__)whole / sizeof(float) % kLine) {}
  ~Scratch() { delete[] whole; }
  float* take(long size) { return (next += size) - size; }
  float *whole, *next;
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

template <long count>
inline Vector polynomial(const float (&coefficients)[count], const Vector& x) {
  Vector value = coefficients[count - 1] * x + coefficients[count - 2];
#pragma GCC unroll 8
  for (long power = count - 3; power >= 0; power--) value = value * x + coefficients[power];
  return value;
}

// Comparisons are written so that NaN goes through, as it does in torch.
inline void activate(bool is_relu, float* values, long count) {
  const Vector zero = {}, limit = zero + DISTRL_TANH_LIMIT;
  for (Vector* x = (Vector*)values; x < (Vector*)(values + count); x++) {
    if (is_relu) {
      *x = *x < zero ? zero : *x;
    } else {
      const Vector above = *x < -limit ? -limit : *x, held = above > limit ? limit : above;
      const Vector square = held * held;
      *x = held * polynomial({DISTRL_TANH_P}, square) / polynomial({DISTRL_TANH_Q}, square);
    }
  }
}

// Takes a gradient back through the activation that gave `values`.
inline void gate(bool is_relu, float* gradient, const float* values, long count) {
  const Vector zero = {}, *y = (const Vector*)values;
  for (Vector* g = (Vector*)gradient; g < (Vector*)(gradient + count); g++, y++)
    *g = is_relu ? (*y <= zero ? zero : *g) : *g * (1 - *y * *y);
}

inline long tiles(long rows) { return (rows + kTile - 1) / kTile; }

// Fills each layer's `outputs` [rows, output].
inline void forward(const Network& net, const float* x, long rows, float* const* outputs, long threads) {
  long size = 0;
  for (long l = 0; l <= net.last; l++) size += (net.layers[l].inputs + 1) * net.layers[l].width();
  Scratch scratch(size);
  float* packed[kMostLayers];  // the bias, and below it the weight's transpose
  for (long l = 0; l <= net.last; l++) {
    const Layer& layer = net.layers[l];
    const long width = layer.width();
    float* to = packed[l] = scratch.take((layer.inputs + 1) * width);
    for (long j = 0; j < layer.outputs; j++) {
      to[j] = layer.bias[j];
      for (long k = 0; k < layer.inputs; k++) to[(k + 1) * width + j] = layer.weight[j * layer.inputs + k];
    }
  }
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long tile = 0; tile < tiles(rows); tile++) {
    alignas(64) float padded[kTile * kMostWidth];
    const long top = tile * kTile, height = least(kTile, rows - top);
    const float* in = x + top * net.layers[0].inputs;
    for (long l = 0; l <= net.last; l++) {
      const Layer& layer = net.layers[l];
      const long width = layer.width();
      float *out = outputs[l] + top * layer.outputs, *sums = l < net.last ? out : padded;
      Sum{packed[l], 0, {in, layer.inputs, 1}, packed[l] + width, sums, layer.inputs, width}.run(height);
      if (l < net.last) activate(net.is_relu, out, height * width);
      else
        for (long j = 0; j < layer.outputs; j++)
          for (long i = 0; i < height; i++) out[i * layer.outputs + j] = padded[i * width + j];
      in = out;
    }
  }
}

// From each layer's `inputs` [rows, input] and the `gradient` of the last outputs, writes that of each
// weight and bias to `result`, one after another. Each thread has fixed rows, so the sums can be repeated.
inline void backward(const Network& net, const float* const* inputs, const float* gradient, long rows,
                     float* result, long threads) {
  threads = least(threads, tiles(rows));
  // Where each layer's sums lie in a thread's part: the bias's, and then the weight's. The first weight's are
  // transposed, because only its outputs are sure to fill vectors.
  long places[kMostLayers + 1] = {};
  for (long l = 0; l <= net.last; l++)
    places[l + 1] = places[l] + net.layers[l].width() + net.layers[l].inputs * net.layers[l].outputs;
  const long size = places[net.last + 1];
  Scratch scratch((threads + 1) * size + kMostWidth);
  float *const parts = scratch.take(threads * size), *const zeros = scratch.take(kMostWidth);
  float* weights[kMostLayers];
  for (long l = 1; l <= net.last; l++) {
    const long count = net.layers[l].inputs * net.layers[l].outputs;
    __builtin_memcpy(weights[l] = scratch.take(count), net.layers[l].weight, count * sizeof(float));
  }
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (long part = 0; part < threads; part++)
    for (long tile = tiles(rows) * part / threads; tile < tiles(rows) * (part + 1) / threads; tile++) {
      alignas(64) float passed[2][kTile * kMostWidth];
      const long top = tile * kTile, height = least(kTile, rows - top);
      const float one = 1, *g = gradient + top * net.layers[net.last].outputs;
      for (long l = net.last; l >= 0; l--) {
        const long ins = net.layers[l].inputs, outs = net.layers[l].outputs;
        const float* in = inputs[l] + top * ins;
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
          gate(net.is_relu, passed[l % 2], in, height * ins);
          g = passed[l % 2];
        }
      }
    }
  for (long part = 1; part < threads; part++)
    for (long n = 0; n < size; n += kLanes)
      *(Vector*)(parts + n) += *(const Vector*)(parts + part * size + n);
  for (long l = 0; l <= net.last; l++) {
    const long ins = net.layers[l].inputs, outs = net.layers[l].outputs;
    const float *bias = parts + places[l], *weight = bias + net.layers[l].width();
    if (l == 0)
      for (long j = 0; j < outs; j++)
        for (long k = 0; k < ins; k++) result[j * ins + k] = weight[k * outs + j];
    else __builtin_memcpy(result, weight, outs * ins * sizeof(float));
    __builtin_memcpy(result + outs * ins, bias, outs * sizeof(float));
    result += (ins + 1) * outs;
  }
}

}  // namespace distrl::perceptron

#pragma GCC pop_options
