// A float32 matrix product for matrices that fit a core's cache.
#pragma once

#include "kernel.hpp"

namespace distrl {

// A tile of the result stays in registers, of which AVX-512 has more, and a panel of the right side in the
// L1 cache.
constexpr long kRows = kLanes == 16 ? 8 : 6, kColumns = 2 * kLanes, kTerms = 256;
constexpr long kLinesPerTile = 16 * kColumns / kLine;
constexpr long kMinSharedWork = 1 << 18;  // in multiplications; less is done before a second thread wakes

typedef float Panel[kTerms][kColumns];

struct Matrix {
  const float* data;
  long down, across;  // strides
  Matrix from(long row, long column) const { return {data + row * down + column * across, down, across}; }
  Matrix transposed() const { return {data, across, down}; }
};

// Where a product goes. A ReLU, forward or back, applies to each sum while it is still in a register.
struct Result {
  float* data;
  long down;
  // At most one of these, and then the columns are whole vectors.
  const float* bias;  // [column]: relu(sum + bias)
  const float* gate;  // a ReLU's output, laid out as `data`: the sum where that is positive, and else 0
  Result from(long row, long column) const {
    const long at = row * down + column;
    return {data + at, down, bias ? bias + column : bias, gate ? gate + at : gate};
  }
  Result unless_partial(bool is_partial) const { return is_partial ? Result{data, down} : *this; }
  Vector load(long row, long column) const { return *(const Vector*)(data + row * down + column); }
  void store(long row, long column, Vector sum) const {
    const long at = row * down + column;
    if (bias) sum = relu(sum + *(const Vector*)(bias + column));
    else if (gate) sum = relu_backward(sum, *(const Vector*)(gate + at));
    *(Vector*)(data + at) = sum;
  }
};

// Copies kLanes by kLanes values of a matrix whose columns are contiguous.
inline void pack_square(Matrix b, float* out) {
  Vector square[kLanes];
#pragma GCC unroll 16
  for (long j = 0; j < kLanes; j++) square[j] = *(const Vector*)(b.data + j * b.across);
  transpose(square);
#pragma GCC unroll 16
  for (long k = 0; k < kLanes; k++) *(Vector*)(out + k * kColumns) = square[k];
}

// Copies [terms, columns] of `b`, and fills the other columns with zeros.
inline void pack(Matrix b, long terms, long columns, Panel panel) {
  if (columns < kColumns) __builtin_memset(panel, 0, terms * sizeof panel[0]);
  if (columns == kColumns && b.across == 1) {
    for (long k = 0; k < terms; k++) {
      const Vector *in = (const Vector*)(b.data + k * b.down), left = in[0], right = in[1];
      *(Vector*)panel[k] = left, *(Vector*)(panel[k] + kLanes) = right;
    }
    return;
  }
  long j = 0;
  for (; b.down == 1 && terms >= kLanes && j + kLanes <= columns; j += kLanes)
    for (long next = 0; next < terms; next += kLanes) {
      const long k = least(next, terms - kLanes);  // the last square may overlap the one before
      pack_square(b.from(k, j), &panel[k][j]);
    }
  for (; j < columns; j++)
    for (long k = 0; k < terms; k++) panel[k][j] = b.data[k * b.down + j * b.across];
}

// Prefetches lines `first` to `last` of the [terms, kColumns] that are packed next. They are often in another
// core's cache, and too far apart for the processor to guess. GCC drops a call that does nothing else.
[[gnu::always_inline]] inline void prefetch(Matrix b, long first, long last) {
  constexpr long kInRow = kColumns / kLine;
  for (long line = first; line < last; line++) {
    const Matrix place = b.across == 1 ? b.from(line / kInRow, line % kInRow * kLine)
                                       : b.from(line / kColumns * kLine, line % kColumns);
    __builtin_prefetch(place.data, 0, 2);
  }
}

// Adds a[rows, terms] @ b[terms, vectors] to `sums`, which stay in registers.
template <long rows, long vectors>
[[gnu::always_inline]] inline void accumulate(Vector (&sums)[rows][vectors], const Matrix& a, const float* b,
                                              long b_down, long terms) {
#pragma GCC unroll 4
  for (long k = 0; k < terms; k++) {
    Vector row[vectors];
#pragma GCC unroll 8
    for (long j = 0; j < vectors; j++) row[j] = ((const Vector*)(b + k * b_down))[j];
#pragma GCC unroll 8
    for (long i = 0; i < rows; i++) {
      const float factor = a.data[i * a.down + k * a.across];
#pragma GCC unroll 8
      for (long j = 0; j < vectors; j++) sums[i][j] += factor * row[j];
    }
  }
}

[[gnu::noinline]] inline void store_lanes(float* out, Vector sum, long count, bool adds) {
  for (long lane = 0; lane < count; lane++) out[lane] = (adds ? out[lane] : 0) + sum[lane];
}

// Writes or adds a[rows, terms] @ panel[terms, columns] to `c`.
template <long rows>
inline void tile(const Matrix& a, const Panel panel, long terms, long columns, bool adds, const Result c) {
  Vector sums[rows][2] = {};
#pragma GCC unroll 8
  for (long i = 0; i < rows; i++)
    for (long j = 0; j < kColumns; j += kLine) {
      __builtin_prefetch(c.data + i * c.down + j, 1);
      if (c.gate) __builtin_prefetch(c.gate + i * c.down + j);
    }
  accumulate(sums, a, panel[0], kColumns, terms);
#pragma GCC unroll 8
  for (long i = 0; i < rows; i++)
#pragma GCC unroll 2
    for (long j = 0; j < kColumns; j += kLanes) {
      const Vector sum = sums[i][j / kLanes];
      if (j + kLanes <= columns) c.store(i, j, adds ? c.load(i, j) + sum : sum);
      else if (j < columns) store_lanes(c.from(i, j).data, sum, columns - j, adds);
    }
}

// The columns from `first` to `last` of c = a[rows, terms] @ b[terms, columns], with at least one term.
inline void strip(Matrix a, Matrix b, Result c, long rows, long terms, long columns, long first, long last) {
  alignas(64) Panel panel;
  for (long k = 0; k < terms; k += kTerms)
    for (long j = first; j < last; j += kColumns) {
      const long depth = least(kTerms, terms - k), width = least(kColumns, columns - j);
      pack(b.from(k, j), depth, width, panel);
      const long lines = j + 2 * kColumns <= columns ? depth * kColumns / kLine : 0;
      for (long i = 0, line = 0; i < rows; line += kLinesPerTile) {
        if (line < lines) prefetch(b.from(k, j + kColumns), line, least(line + kLinesPerTile, lines));
        const long left = rows - i;  // single rows are slow, so a last 8 are not split as 6 + 1 + 1
        const long height = left >= kRows && left != kRows + 2 ? kRows : left >= 4 ? 4 : 1;
        const auto run = height == kRows ? tile<kRows> : height == 4 ? tile<4> : tile<1>;
        run(a.from(i, k), panel, depth, width, k > 0, c.from(i, j).unless_partial(k + depth < terms));
        i += height;
      }
    }
}

// Threads share out the rows as the loops around a product do, so each finds its part of an activation in its
// own cache. Cores are seldom equally fast, so one that is done takes strips of `width` columns from the
// others' parts, which changes no sum. `compute` gets a strip's first row, its height, and its range of columns.
template <class Strip>
inline void share(long rows, long terms, long columns, long width, long threads, const Strip& compute) {
  if (threads == 1 || rows * (terms < kLine ? kLine : terms) * columns < kMinSharedWork)
    return compute(0, rows, 0, columns);
  struct alignas(64) { long column; } next[kMaxThreads];
  for (long part = 0; part < threads; part++) next[part].column = 0;
  in_parallel(threads, [&](long own) {
    for (long turn = 0; turn < threads; turn++) {
      const long part = (own + turn) % threads;
      const long top = rows * part / threads, height = rows * (part + 1) / threads - top;
      for (long j; (j = __atomic_fetch_add(&next[part].column, width, __ATOMIC_RELAXED)) < columns;)
        compute(top, height, j, least(j + width, columns));
    }
  });
}

}  // namespace distrl
