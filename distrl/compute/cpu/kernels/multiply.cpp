// A matrix product, by whichever way suits its shape and its values.
#include "narrow.hpp"
#include "sparse.hpp"

namespace distrl {

typedef void Sgemm(const char*, const char*, const int*, const int*, const int*, const float*, const float*,
                   const int*, const float*, const int*, const float*, float*, const int*);

#ifdef __AVX2__
constexpr long kFewTerms = kTerms;  // up to here, BLAS is no faster
#else
constexpr long kFewTerms = 0;  // the tiles are not laid out for other registers
#endif

struct Product {
  float* c;  // contiguous
  const float* a;
  Word a_down, a_across;
  const float* b;
  Word b_down, b_across, rows, terms, columns;
  Sgemm* sgemm;  // torch's BLAS, where it is the faster for dense products of many terms
  const float *bias, *gate;  // as in `Result`
};

// Returns whether BLAS takes these strides. It counts by columns, so it is asked for the transpose.
static bool by_blas(Sgemm* sgemm, Matrix a, Matrix b, float* c, int rows, int terms, int columns) {
  const auto pitch = [](Matrix m, long height, long width) {
    return m.across == 1 && m.down >= width ? m.down : m.down == 1 && m.across >= height ? -m.across : 0;
  };
  const int of_a = pitch(a, rows, terms), of_b = pitch(b, terms, columns);
  const int a_pitch = __builtin_abs(of_a), b_pitch = __builtin_abs(of_b);
  const float one = 1, zero = 0;
  if (!sgemm || !of_a || !of_b) return false;
  sgemm(of_b > 0 ? "N" : "T", of_a > 0 ? "N" : "T", &columns, &rows, &terms, &one, b.data, &b_pitch, a.data,
        &a_pitch, &zero, c, &columns);
  return true;
}

// In place of `strip`, where `c` holds the sums already.
static void apply_relu(Matrix, Matrix, Result c, long rows, long, long, long first, long last) {
  for (long i = 0; i < rows; i++)
    for (long j = first; j < last; j += kLanes) c.store(i, j, c.load(i, j));
}

KERNEL(multiply, Product) {
  const Matrix a = {op.a, (long)op.a_down, (long)op.a_across};
  const Matrix b = {op.b, (long)op.b_down, (long)op.b_across};
  const long rows = op.rows, terms = op.terms, columns = op.columns;
  const Result c = {op.c, columns, op.bias, op.gate};
  const bool is_plain = !c.bias && !c.gate;
  if (narrow::product(a, b, c, rows, terms, columns, threads)) return true;
  const bool is_sparse = sparse::is_faster(a, rows, terms, columns);
  const bool tries_blas = !is_sparse && terms > kFewTerms;
  const bool is_multiplied = tries_blas && by_blas(op.sgemm, a, b, c.data, rows, terms, columns);
  if (is_multiplied && is_plain) return true;
  // A long `a` is not read again for each strip.
  const long width = is_sparse ? sparse::kWidth : terms <= kTerms ? kColumns : columns;
  const auto compute = is_multiplied ? apply_relu : is_sparse ? sparse::strip : strip;
  share(rows, terms, columns, width, threads, [&](long top, long height, long first, long last) {
    compute(a.from(top, 0), b, c.from(top, 0), height, terms, columns, first, last);
  });
  return true;
}

}  // namespace distrl
