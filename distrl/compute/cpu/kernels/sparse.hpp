// A matrix product that skips the zeros of its left side. Behind a ReLU, most activations and most of their
// gradients are zero.
#pragma once

#include "product.hpp"

namespace distrl::sparse {

typedef __UINT64_TYPE__ Bits;
typedef unsigned Words __attribute__((vector_size(4 * kLanes)));
typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));

// A tile's rows of a strip stay in registers. A panel holds the strip's parts one below another.
constexpr long kHeight = kLanes == 16 ? 2 : 1;
constexpr long kDepth = 64, kParts = kTerms / kDepth, kWidth = kParts * kColumns, kVectors = kWidth / kLanes;
constexpr long kSampledLines = 8;
constexpr float kMaxFilled = kHeight == 2 ? 0.7f : 0.6f;  // a little above this, the dense product is as fast

// Estimates the share of zeros from a few of the contiguous rows or columns. A wrong answer costs only time.
inline bool is_faster(Matrix a, long rows, long terms, long columns) {
  if (rows < kLine || terms < kDepth / 2 || columns < kWidth || (a.down != 1 && a.across != 1)) return false;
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
#ifdef __AVX512F__
    constexpr int kUnequal = 4, kUsualRounding = 4;
    if (a.across == 1)
#pragma GCC unroll 4
      for (; k + kLanes <= terms; k += kLanes) {
        const Vector values = *(const Vector*)(row + k);
        found |= (Bits)__builtin_ia32_cmpps512_mask(values, Vector{}, kUnequal, -1, kUsualRounding) << k;
      }
#endif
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

// Loads from the panel limit the speed, so rows that have the same term share them. This adds the terms of exactly the
// rows in the bit mask `users`, and then does the same for each lower mask.
template <long rows, long users = (1 << rows) - 1>
[[gnu::always_inline]] inline void add_terms(Vector (&sums)[rows][kVectors], Matrix a, const Bits* bits,
                                             const Panel panel) {
  Bits left = -1;
#pragma GCC unroll 2
  for (long i = 0; i < rows; i++) left &= users >> i & 1 ? bits[i] : ~bits[i];
  for (; left; left &= left - 1) {
    const long k = __builtin_ctzll(left);
    const float* values = panel[k];
    asm("" : "+r"(values));  // with an index in its address, Intel splits each multiply-add in two
#pragma GCC unroll 8
    for (long v = 0; v < kVectors; v++) {
      Vector value = ((const Vector*)(values + v / 2 * kDepth * kColumns))[v % 2];
      if constexpr (users & (users - 1)) keep_in_register(value);
#pragma GCC unroll 2
      for (long i = 0; i < rows; i++)
        if (users >> i & 1) sums[i][v] += *a.from(i, k).data * value;
    }
  }
  if constexpr (users > 1) add_terms<rows, users - 1>(sums, a, bits, panel);
}

// Writes or adds the terms of these rows of `a` that `bits` names.
template <long rows>
[[gnu::always_inline]] inline void tile(Matrix a, const Bits* bits, const Panel panel, bool adds, const Result c) {
  if (adds && !(bits[0] | bits[rows - 1]) && !c.bias && !c.gate) return;
  Vector sums[rows][kVectors];
#pragma GCC unroll 2
  for (long i = 0; i < rows; i++)
#pragma GCC unroll 8
    for (long v = 0; v < kVectors; v++) sums[i][v] = adds ? c.load(i, v * kLanes) : Vector{};
  add_terms(sums, a, bits, panel);
#pragma GCC unroll 2
  for (long i = 0; i < rows; i++)
#pragma GCC unroll 8
    for (long v = 0; v < kVectors; v++) c.store(i, v * kLanes, sums[i][v]);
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
        long i = 0;
        for (; i + kHeight <= height; i += kHeight)
          tile<kHeight>(a.from(top + i, k), bits + i, panel, k > 0, out.from(top + i, first));
        if (i < height) tile<1>(a.from(top + i, k), bits + i, panel, k > 0, out.from(top + i, first));
      }
    }
  distrl::strip(a, b, c, rows, terms, columns, first, last);
}

}  // namespace distrl::sparse
