// Products with very few rows or columns, as at a network's two ends. They read the large side once, in
// place, where `product` would copy it and compute a whole tile.
#pragma once

#include "product.hpp"

namespace distrl::narrow {

constexpr long kMax = 8;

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

// The same for few rows, and a `c` of any strides. The rows of `b` are contiguous, in fours of vectors.
inline void weighted_rows(Matrix a, Matrix b, float* c, long c_down, long c_across, long rows, long terms,
                          long columns, long threads) {
  Scratch partial(threads * rows * columns);
  in_parallel(threads, [&](long part) {
    const long first = terms * part / threads, count = terms * (part + 1) / threads - first;
    for (long j = 0; j < columns; j += 4 * kLanes)
      for (long i = 0; i < rows; i++) {
        Vector sums[1][4] = {};
        accumulate(sums, a.from(i, first), b.from(first, j).data, b.down, count);
#pragma GCC unroll 4
        for (long v = 0; v < 4; v++) ((Vector*)(partial.next + (part * rows + i) * columns + j))[v] = sums[0][v];
      }
  });
  for (long part = 1; part < threads; part++)
    for (long n = 0; n < rows * columns; n += kLanes)
      *(Vector*)(partial.next + n) += *(const Vector*)(partial.next + part * rows * columns + n);
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < columns; j++) c[i * c_down + j * c_across] = partial.next[i * columns + j];
}

// Returns whether the product is of this kind, and so has been computed.
inline bool product(Matrix a, Matrix b, float* c, long rows, long terms, long columns, long threads) {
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
