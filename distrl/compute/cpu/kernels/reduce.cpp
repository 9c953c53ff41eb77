// Sums and maxima along the middle axis of a contiguous array.
#include "kernel.hpp"

namespace distrl {

struct Reduction {
  float* out;       // [outer, inner]
  const float* in;  // [outer, count, inner]
  Word outer, count, inner;
};

// `take` adds a value to a partial result, and `Joined` joins partial results.
struct Add {
  typedef Add Joined;
  static constexpr float kStart = 0;
  template <class T>
  static T take(T partial, T x) { return partial + x; }
};
struct AddSquare : Add {
  template <class T>
  static T take(T partial, T x) { return partial + x * x; }
};
struct KeepLarger {
  typedef KeepLarger Joined;
  static constexpr float kStart = -kInfinity;
  template <class T>
  static T take(T partial, T x) { return larger(partial, x); }
};

// Reduces `count` rows of `vectors`, which are `down` floats apart.
template <class How, long vectors>
inline void strip(const float* in, long count, long down, float* out) {
  Vector partial[vectors];
#pragma GCC unroll 4
  for (long v = 0; v < vectors; v++) partial[v] = splat(How::kStart);
  for (long k = 0; k < count; k++)
#pragma GCC unroll 4
    for (long v = 0; v < vectors; v++) partial[v] = How::take(partial[v], ((const Vector*)(in + k * down))[v]);
#pragma GCC unroll 4
  for (long v = 0; v < vectors; v++) ((Vector*)out)[v] = partial[v];
}

template <class How>
inline float line(const float* in, long count) {
  constexpr long kWidth = 4 * kLanes;
  typedef typename How::Joined Joined;
  float result = How::kStart, partial[kWidth];
  const long done = count / kWidth * kWidth;
  if (done) {
    strip<How, 4>(in, count / kWidth, kWidth, partial);
    strip<Joined, 1>(partial, 4, kLanes, partial);
    for (long lane = 0; lane < kLanes; lane++) result = Joined::take(result, partial[lane]);
  }
  for (long k = done; k < count; k++) result = How::take(result, in[k]);
  return result;
}

template <class How>
[[gnu::noinline]] void planes(const float* in, long outer, long count, long inner, float* out) {
  for (; outer--; in += count * inner, out += inner) {
    long j = 0;
    if (inner == 1) out[j++] = line<How>(in, count);
    for (; j + 4 * kLanes <= inner; j += 4 * kLanes) strip<How, 4>(in + j, count, inner, out + j);
    for (; j + kLanes <= inner; j += kLanes) strip<How, 1>(in + j, count, inner, out + j);
    for (; j < inner; j++) {
      float result = How::kStart;
      for (long k = 0; k < count; k++) result = How::take(result, in[k * inner + j]);
      out[j] = result;
    }
  }
}

// Each thread takes a run of the input, as it does in the loops that wrote it.
template <class How>
inline bool reduce(const Reduction& op, long threads) {
  const long count = op.count, inner = op.inner;
  const long parts = op.outer * count * inner < kMinSharedValues ? 1 : threads;
  if (op.outer > 1 || parts == 1) {
    in_parallel(parts, [&](long part) {
      const long first = op.outer * part / parts, last = op.outer * (part + 1) / parts;
      planes<How>(op.in + first * count * inner, last - first, count, inner, op.out + first * inner);
    });
    return true;
  }
  Scratch partial(parts * inner);
  in_parallel(parts, [&](long part) {
    const long first = count * part / parts, last = count * (part + 1) / parts;
    planes<How>(op.in + first * inner, 1, last - first, inner, partial.next + part * inner);
  });
  planes<typename How::Joined>(partial.next, 1, parts, inner, op.out);
  return true;
}

KERNEL(reduce_sum, Reduction) { return reduce<Add>(op, threads); }
KERNEL(reduce_squares, Reduction) { return reduce<AddSquare>(op, threads); }
KERNEL(reduce_maximum, Reduction) { return reduce<KeepLarger>(op, threads); }

}  // namespace distrl
