// Products with very few rows, terms or columns, as at a network's two ends. They read the large side once, in
// place, where `product` would copy it and compute a whole tile.
#pragma once

#include "product.hpp"

namespace distrl::narrow {

constexpr long kMax = 8, kMaxTerms = 4;

// c = a[rows, terms] @ b[terms, columns], for few columns. The rows of `a` are contiguous whole vectors.
inline void dots(Matrix a, Matrix b, float* c, long rows, long terms, long columns, long threads) {
  Scratch packed(columns * terms);
  for (long j = 0; j < columns; j++)
    for (long k = 0; k < terms; k++) packed.next[j * terms + k] = *b.from(k, j).data;
  in_parallel(threads, [&](long part) {
    const long last = rows * (part + 1) / threads;
    for (long top = rows * part / threads; top < last; top += 4)
      for (long j = 0; j < columns; j++) {
        Vector sums[4] = {};
        for (long k = 0; k < terms; k += kLanes)
#pragma GCC unroll 4
          for (long i = 0; i < 4; i++)
            sums[i] += *(const Vector*)(a.data + least(top + i, last - 1) * a.down + k) *
                       *(const Vector*)(packed.next + j * terms + k);
#pragma GCC unroll 4
        for (long i = 0; i < 4; i++) c[least(top + i, last - 1) * columns + j] = total(sums[i]);
      }
  });
}

// c = a[rows, terms] @ b[terms, four vectors].
template <long rows>
inline void row_sums(const Matrix& a, const Matrix& b, long terms, const Result c) {
  Vector sums[rows][4] = {};
  accumulate(sums, a, b.data, b.down, terms);
#pragma GCC unroll 16
  for (long n = 0; n < 4 * rows; n++) c.store(n / 4, n % 4 * kLanes, sums[n / 4][n % 4]);
}

// As `dots`, for few rows, and a `c` of any strides. The rows of `b` are contiguous, in fours of vectors.
inline void weighted_rows(Matrix a, Matrix b, float* c, long c_down, long c_across, long rows, long terms,
                          long columns, long threads) {
  static constexpr decltype(&row_sums<1>) by_height[] = {row_sums<1>, row_sums<2>, row_sums<3>, row_sums<4>};
  Scratch partial(threads * rows * columns);
  in_parallel(threads, [&](long part) {
    const long first = terms * part / threads, count = terms * (part + 1) / threads - first;
    const Result own = {partial.next + part * rows * columns, columns};
    for (long j = 0; j < columns; j += 4 * kLanes)
      for (long i = 0, height; i < rows; i += height) {
        height = least(rows - i, kLanes == 16 ? 4 : 2);  // as many as the registers hold
        by_height[height - 1](a.from(i, first), b.from(first, j), count, own.from(i, j));
      }
  });
  for (long part = 1; part < threads; part++)
    for (long n = 0; n < rows * columns; n += kLanes)
      *(Vector*)(partial.next + n) += *(const Vector*)(partial.next + part * rows * columns + n);
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) c[i * c_down + j * c_across] = partial.next[i * columns + j];
}

// Rows of c = a[rows, terms] @ b[terms, columns], for a contiguous `b`. Writing `c` is what takes the time with few
// terms, so this goes through it in order.
inline void fill_rows(Matrix a, const float* b, Result c, long rows, long terms, long columns) {
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < columns; j += 8 * kLanes) {
      Vector sums[1][8] = {};
      accumulate(sums, a.from(i, 0), b + j, columns, terms);
#pragma GCC unroll 8
      for (long v = 0; v < 8; v++) c.store(i, j + v * kLanes, sums[0][v]);
    }
}

// As `dots`, for few terms and columns in eights of vectors.
inline void outer_products(Matrix a, Matrix b, Result c, long rows, long terms, long columns, long threads) {
  Scratch packed(terms * columns);
  for (long k = 0; k < terms; k++)
    for (long j = 0; j < columns; j++) packed.next[k * columns + j] = *b.from(k, j).data;
  in_parallel(threads, [&](long part) {
    const long top = rows * part / threads, height = rows * (part + 1) / threads - top;
    fill_rows(a.from(top, 0), packed.next, c.from(top, 0), height, terms, columns);
  });
}

// Returns whether the product is of this kind, and so has been computed.
inline bool product(Matrix a, Matrix b, Result result, long rows, long terms, long columns, long threads) {
  if (terms <= kMaxTerms && columns % (8 * kLanes) == 0) {
    outer_products(a, b, result, rows, terms, columns, rows * columns < kMinSharedValues ? 1 : threads);
    return true;
  }
  if (result.bias || result.gate) return false;
  float* const c = result.data;
  if ((rows + columns) * terms < kMinSharedValues) threads = 1;
  if (columns <= kMax && a.across == 1 && terms % kLanes == 0)
    dots(a, b, c, rows, terms, columns, threads);
  else if (rows <= kMax && b.across == 1 && columns % (4 * kLanes) == 0)
    weighted_rows(a, b, c, columns, 1, rows, terms, columns, threads);
  else if (columns <= kMax && a.down == 1 && rows % (4 * kLanes) == 0)
    weighted_rows(b.transposed(), a.transposed(), c, 1, columns, columns, terms, rows, threads);
  else return false;
  return true;
}

}  // namespace distrl::narrow
