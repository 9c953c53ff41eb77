// Forward and backward of layer normalisation. A row stays in the L1 cache for all passes through it.
#include "kernel.hpp"

namespace distrl {

struct Normalization {
  Word rows, columns;
  const float *epsilon, *x, *weight, *bias;
  float *mean, *scale, *out;  // [row], [row], [row, column]
  // Backward, `out` is the gradient of x, and the mean and the scale are given.
  const float* gradient;
  float *to_weight, *to_bias;
};

// A place in a row, at which whole vectors are read and written, or single floats at the row's end.
template <class T>
struct Place {
  long column;
  T operator()(const float* row) const {
    T value;
    return __builtin_memcpy(&value, row + column, sizeof value), value;
  }
  T write(float* row, T value) const { return __builtin_memcpy(row + column, &value, sizeof value), value; }
};

// The sum of `term(place)` over a row.
template <class Term>
[[gnu::always_inline]] inline float along(long columns, const Term& term) {
  typedef float Whole __attribute__((vector_size(sizeof(Vector))));
  Vector sums = {};
  long j = 0;
  for (; j + kLanes <= columns; j += kLanes) sums += term(Place<Whole>{j});
  float sum = total(sums);
  for (; j < columns; j++) sum += term(Place<float>{j});
  return sum;
}

KERNEL(layer_norm, Normalization) {
  const long columns = op.columns, parts = op.rows * columns < kMinSharedValues ? 1 : threads;
  in_parallel(parts, [&](long part) {
    const float *const weight = op.weight, *const bias = op.bias;
    const long last = op.rows * (part + 1) / parts;
    // Each trip takes several rows in turn, so that one row's sum is not waited for.
    for (long top = op.rows * part / parts; top < last; top += 8) {
      const long bottom = least(top + 8, last);
      for (long i = top; i < bottom; i++)
        op.mean[i] = along(columns, [x = op.x + i * columns](auto at) { return at(x); }) / columns;
      for (long i = top; i < bottom; i++) {
        const float *const x = op.x + i * columns, mean = op.mean[i];
        const float squares = along(columns, [=](auto at) { return (at(x) - mean) * (at(x) - mean); });
        op.scale[i] = 1 / __builtin_sqrtf(squares / columns + *op.epsilon);
      }
      for (long i = top; i < bottom; i++) {
        const float *const x = op.x + i * columns, mean = op.mean[i], scale = op.scale[i];
        float* const out = op.out + i * columns;
        along(columns, [=](auto at) { return at.write(out, (at(x) - mean) * scale * at(weight) + at(bias)); });
      }
    }
  });
  return true;
}

KERNEL(layer_norm_backward, Normalization) {
  const long columns = op.columns, parts = op.rows * columns < kMinSharedValues ? 1 : threads;
  const long room = (columns / kLine + 1) * kLine;
  Scratch scratch(2 * parts * room);
  float* const partial = scratch.zeros(2 * parts * room);
  in_parallel(parts, [&](long part) {
    const float* const weight = op.weight;
    float *const to_weight = partial + 2 * part * room, *const to_bias = to_weight + room;
    for (long i = op.rows * part / parts; i < op.rows * (part + 1) / parts; i++) {
      const float *const x = op.x + i * columns, *const g = op.gradient + i * columns;
      const float mean = op.mean[i], scale = op.scale[i];
      const auto normal = [=](auto at) { return (at(x) - mean) * scale; };
      const float level = along(columns, [=](auto at) {
        at.write(to_bias, at(to_bias) + at(g));
        return at(g) * at(weight);
      }) / columns;
      const float slope = along(columns, [=](auto at) {
        const auto term = at(g) * normal(at);
        at.write(to_weight, at(to_weight) + term);
        return term * at(weight);
      }) / columns;
      along(columns, [=, out = op.out + i * columns](auto at) {
        return at.write(out, (at(g) * at(weight) - level - normal(at) * slope) * scale);
      });
    }
  });
  for (long j = 0; j < columns; j++) {
    float to_weight = 0, to_bias = 0;
    for (long part = 0; part < parts; part++)
      to_weight += partial[2 * part * room + j], to_bias += partial[(2 * part + 1) * room + j];
    op.to_weight[j] = to_weight, op.to_bias[j] = to_bias;
  }
  return true;
}

}  // namespace distrl
