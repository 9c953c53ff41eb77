// A matrix product that skips the zeros of its left side. Behind a ReLU, most activations and most of their
// gradients are zero.
#pragma once

#include "product.hpp"

namespace distrl::sparse {

typedef __UINT64_TYPE__ Bits;
typedef unsigned Words __attribute__((vector_size(4 * kLanes)));
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));

// One row of a strip stays in registers. A panel holds the strip's parts one below another.
constexpr long kDepth = 64, kParts = kTerms / kDepth, kWidth = kParts * kColumns, kVectors = kWidth / kLanes;
constexpr long kSampledLines = 8;
constexpr float kMaxFilled = 0.6f;  // a little above this, the dense product is as fast

// Estimates the share of zeros from a few of the contiguous rows or columns. A wrong answer costs only time.
inline bool is_faster(Matrix a, long rows, long terms, long columns) {
  if (rows < kLine || terms < kDepth || columns < kWidth || (a.down != 1 && a.across != 1)) return false;
  const bool by_rows = a.across == 1;
  const long lines = by_rows ? rows : terms, length = by_rows ? terms : rows;
  long filled = 0;
  for (long n = 0; n < kSampledLines; n++) {
    const float* line = a.data + lines * n / kSampledLines * (by_rows ? a.down : a.across);
    for (long k = 0; k < length; k++) filled += line[k] != 0;
  }
  return filled < kMaxFilled * kSampledLines * length;
}

// For each of at most kLanes rows, a bit for each of at most kDepth terms that is not zero.
inline void find(Matrix a, long rows, long terms, Bits* bits) {
  if (a.down == 1 && rows == kLanes) {
    Words halves[2];
    for (long half = 0; half < 2; half++) {
      Words found = {};
      for (long k = least(terms, 32 * half + 32); k-- > 32 * half;)
        found += found - (Words)(*(const Vector*)(a.data + k * a.across) != 0);  // true is -1
      halves[half] = found;
    }
    for (long i = 0; i < rows; i++) bits[i] = (Bits)halves[1][i] << 32 | halves[0][i];
    return;
  }
  for (long i = 0; i < rows; i++) {
    const float* row = a.data + i * a.down;
    Bits found = 0;
    long k = 0;
#ifdef __AVX2__
    if (a.across == 1)
#pragma GCC unroll 8
      for (; k + 8 <= terms; k += 8)
        found |= (Bits)__builtin_ia32_movmskps256((Eight)(*(const Eight*)(row + k) != 0)) << k;
#endif
    for (; k < terms; k++) found |= (Bits)(row[k * a.across] != 0) << k;
    bits[i] = found;
  }
}

// Writes or adds the terms of one row of `a` that `bits` names.
[[gnu::always_inline]] inline void row(Matrix a, Bits bits, const Panel panel, bool adds, const Result c) {
  Vector sums[kVectors];
#pragma GCC unroll 8
  for (long v = 0; v < kVectors; v++) sums[v] = adds ? c.load(0, v * kLanes) : Vector{};
  for (; bits; bits &= bits - 1) {
    const long k = __builtin_ctzll(bits);
    const float factor = a.data[k * a.across], *values = panel[k];
    asm("" : "+r"(values));  // with an index in its address, Intel splits each multiply-add in two
#pragma GCC unroll 8
    for (long v = 0; v < kVectors; v++)
      sums[v] += factor * ((const Vector*)(values + v / 2 * kDepth * kColumns))[v % 2];
  }
#pragma GCC unroll 8
  for (long v = 0; v < kVectors; v++) c.store(0, v * kLanes, sums[v]);
}

// As `distrl::strip`, except that a zero in `a` hides a NaN or an infinity in `b`. Columns that fill no strip go
// to the dense kernel.
inline void strip(Matrix a, Matrix b, Result c, long rows, long terms, long columns, long first, long last) {
  alignas(64) Panel panel;
  for (; first + kWidth <= last; first += kWidth)
    for (long k = 0; k < terms; k += kDepth) {
      const long depth = least(kDepth, terms - k);
      const Result out = c.unless_partial(k + depth < terms);
      for (long part = 0; part < kParts; part++)
        pack(b.from(k, first + part * kColumns), depth, kColumns, panel + part * kDepth);
      for (long top = 0; top < rows; top += kLanes) {
        Bits bits[kLanes];
        const long height = least(kLanes, rows - top);
        find(a.from(top, k), height, depth, bits);
        for (long i = 0; i < height; i++)
          if (bits[i] || k == 0 || out.bias || out.gate)
            row(a.from(top + i, k), bits[i], panel, k > 0, out.from(top + i, first));
      }
    }
  distrl::strip(a, b, c, rows, terms, columns, first, last);
}

}  // namespace distrl::sparse
