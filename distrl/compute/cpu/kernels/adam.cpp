// Adam's pass over the parameters. As a loop of separate steps, it would wait for memory and compute in turns.
#include "kernel.hpp"

namespace distrl {

constexpr long kPrefetchDistance = 1024;  // in floats

// See `adam_update` in fusions.py.
struct Adam {
  float *parameters, *mean, *square;
  const float* gradient;
  const float* scales;     // the rate and the floor
  const float* constants;  // the two moments' weights, and the gradient's offset
  Word size;
};

// The values from `first` to `last`, which are whole vectors.
static void update(const Adam op, long first, long last) {
  const float rate = op.scales[0], floor = op.scales[1];
  const float mean_weight = op.constants[0], square_weight = op.constants[1], offset = op.constants[2];
  for (long n = first; n < last; n += kLanes) {
    __builtin_prefetch(op.parameters + n + kPrefetchDistance, 1);  // other cores have copies to give up first
    const Vector gradient = *(const Vector*)(op.gradient + n) + offset;
    Vector mean = *(Vector*)(op.mean + n), square = *(Vector*)(op.square + n);
    *(Vector*)(op.mean + n) = mean += mean_weight * (gradient - mean);
    *(Vector*)(op.square + n) = square += square_weight * (gradient * gradient - square);
    *(Vector*)(op.parameters + n) -= mean / (sqrt(square) + floor) * rate;
  }
}

// The values from `first` on, which fill no vector, go through padded copies.
static void update_rest(const Adam& op, long first) {
  float parameters[kLanes] = {}, mean[kLanes] = {}, square[kLanes] = {}, gradient[kLanes] = {};
  const auto copy = [&](float* to, const float* from) { __builtin_memcpy(to, from, (op.size - first) * sizeof(float)); };
  copy(parameters, op.parameters + first), copy(mean, op.mean + first), copy(square, op.square + first);
  copy(gradient, op.gradient + first);
  update({parameters, mean, square, gradient, op.scales, op.constants}, 0, kLanes);
  copy(op.parameters + first, parameters), copy(op.mean + first, mean), copy(op.square + first, square);
}

KERNEL(adam, Adam) {
  const long vectors = op.size / kLanes, parts = op.size < kMinSharedValues ? 1 : threads;
  in_parallel(parts, [&](long part) {
    update(op, vectors * part / parts * kLanes, vectors * (part + 1) / parts * kLanes);
  });
  update_rest(op, vectors * kLanes);
  return true;
}

}  // namespace distrl
