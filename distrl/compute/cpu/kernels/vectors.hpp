// Vectors of floats, and functions of them. Comparisons are written so that NaN goes through, as in torch.
// No kernel includes a standard header, which keeps the build quick and small.
#pragma once

namespace distrl {

#ifdef __AVX512F__
constexpr long kLanes = 16;  // floats in a register
#else
constexpr long kLanes = 8;
#endif
constexpr long kLine = 16;  // floats in a line of the cache

typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int Integers __attribute__((vector_size(4 * kLanes)));

inline long least(long a, long b) { return a < b ? a : b; }
inline Vector splat(float x) { return x - Vector{}; }  // adding zero would lose the sign of -0
inline Vector relu(Vector x) { return x < 0 ? Vector{} : x; }
inline Vector relu_backward(Vector gradient, Vector output) { return output <= 0 ? Vector{} : gradient; }

// A compiler would otherwise load the value again for each use.
[[gnu::always_inline]] inline void keep_in_register(Vector& x) {
#ifdef __AVX__
  asm("" : "+v"(x));
#endif
}

template <class T>
inline T larger(T a, T b) {
  return a != a ? a : a > b ? a : b;
}

inline float total(Vector x) {
#pragma GCC unroll 4
  for (long half = kLanes / 2; half; half /= 2)
#pragma GCC unroll 8
    for (long lane = 0; lane < half; lane++) x[lane] += x[lane + half];
  return x[0];
}

// Swaps the blocks of this size beside the diagonal, and then those within each block. Compilers find the
// shuffles in a list of lanes, but not in a loop.
template <long size = kLanes / 2, long... lane>
[[gnu::always_inline]] inline void transpose(Vector (&square)[kLanes]) {
  if constexpr (sizeof...(lane) < kLanes) {
    transpose<size, lane..., sizeof...(lane)>(square);
  } else if constexpr (size > 0) {
#pragma GCC unroll 16
    for (long row = 0; row < kLanes; row++) {
      if (row & size) continue;
      const Vector x = square[row], y = square[row + size];
      square[row] = Vector{(lane & size ? y : x)[lane & ~size]...};
      square[row + size] = Vector{(lane & size ? y : x)[lane | size]...};
    }
    transpose<size / 2, lane...>(square);
  }
}

inline Vector clamped(Vector x, float low, float high) {
  x = x < low ? splat(low) : x;
  return x > high ? splat(high) : x;
}

template <long count>
inline Vector polynomial(const float (&coefficients)[count], Vector x) {
  Vector value = coefficients[count - 1] * x + coefficients[count - 2];
#pragma GCC unroll 8
  for (long power = count - 3; power >= 0; power--) value = value * x + coefficients[power];
  return value;
}

inline Vector sqrt(Vector x) {
#ifdef __AVX__
  asm("vsqrtps %0, %0" : "+v"(x));
#else
  for (long lane = 0; lane < kLanes; lane++) x[lane] = __builtin_sqrtf(x[lane]);
#endif
  return x;
}

// x P(x^2) / Q(x^2), to 4e-7: a least-squares fit on [0, 9], beyond which float32 has tanh = 1.
inline Vector tanh(Vector x) {
  x = clamped(x, -9, 9);
  const Vector square = x * x;
  return x * polynomial({1.f, 0.13392368711f, 3.5090580144e-3f, 2.0830678313e-5f, 1.366161438e-8f}, square) /
         polynomial({1.f, 0.46725687346f, 2.5928231346e-2f, 3.3076605847e-4f, 7.9022100296e-7f}, square);
}

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2High = 0.693359375f, kLog2Low = -2.12194440e-4f;  // whole multiples of the first are exact

// exp(x) = 2^n (1 + rest), with the rest from Taylor's series. What would be subnormal becomes zero.
template <bool less_one>
inline Vector exp(Vector x) {
  const float kLowest = -87.3f, kRounder = 12582912;  // 1.5 * 2^23: a sum with it has no fraction
  const Vector kept = clamped(x, kLowest, 89), shifted = kept * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vector r = kept - n * kLog2High - n * kLog2Low;
  const Vector rest = r + r * r * polynomial({1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f}, r);
  // In two factors, because 2^128 is no float.
  const Integers whole = (Integers)shifted - (Integers)splat(kRounder), half = whole >> 1;
  const Vector first = (Vector)((half + 127) << 23), second = (Vector)((whole - half + 127) << 23);
  const Vector value = (first * rest + first) * second, power = first * second;
  if (less_one) return x > 20 ? value : power * rest + (power - 1);
  return x < kLowest ? Vector{} : value;
}

// x = 2^n m with m near 1, and log(m) = 2 atanh((m - 1) / (m + 1)) by its series.
inline Vector log(Vector x) {
  const auto is_subnormal = x < 0x1p-126f;
  const Integers bits = (Integers)(is_subnormal ? x * 0x1p23f : x);
  const Integers whole = (bits - (Integers)splat(0.70710678f)) >> 23;
  const Vector m = (Vector)(bits - whole * (1 << 23)), s = (m - 1) / (m + 1);
  const Vector n = __builtin_convertvector(whole, Vector) - (is_subnormal ? splat(23) : Vector{});
  const Vector value = n * kLog2Low + s * polynomial({2.f, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f}, s * s);
  const Vector special = x == 0 ? splat(-kInfinity) : x < 0 ? splat(__builtin_nanf("")) : x;
  return x > 0 ? (x < kInfinity ? value + n * kLog2High : x) : special;
}

}  // namespace distrl
