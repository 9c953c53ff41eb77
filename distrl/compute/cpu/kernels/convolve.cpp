// A 2-D convolution and its gradients, as products with the input's patches. These skip zeros, which
// torch's convolutions do not. Images are [image, y, x, channel], and weights [out, y, x, channel].
#include "sparse.hpp"

namespace distrl {

constexpr long kPatches = 128;  // are taken at a time, so that they stay in a core's L2 cache
constexpr long kFewOuts = 64;  // up to here, gathering and packing patches takes longer than it saves

struct Axis {
  Word length, out_length, kernel, stride, padding;
};

struct Convolution {
  Word images, channels, outs;
  Axis y, x;
  // The kernel's name says which one of these it writes. `weight` is transposed for the forward pass.
  float *input, *weight, *output;

  long terms() const { return y.kernel * x.kernel * channels; }
  long positions() const { return y.out_length * x.out_length; }
  Matrix outputs(long position) const { return {output + position * outs, (long)outs, 1}; }

  // Calls `run(n, corner, top, left)` for the n-th of these positions. `corner` is an index in the input.
  template <class Run>
  void each_patch(long first, long count, const Run& run) const {
    long image = first / positions(), i = first / x.out_length % y.out_length, j = first % x.out_length;
    for (long n = 0; n < count; n++) {
      const long top = i * y.stride - y.padding, left = j * x.stride - x.padding;
      run(n, ((image * y.length + top) * x.length + left) * channels, top, left);
      if (++j == x.out_length) j = 0, i++;
      if (i == y.out_length) i = 0, image++;
    }
  }

  // Calls `run(in_input, in_patches, count)` for each stretch of a patch that lies inside its image.
  template <class Run>
  void each_stretch(long first, long count, float* patches, const Run& run) const {
    each_patch(first, count, [&](long n, long corner, long top, long left) {
      const long skipped = -least(left, 0), width = least(x.kernel, x.length - left) - skipped;
      for (long row = -least(top, 0); row < least(y.kernel, y.length - top); row++)
        run(input + (corner + (row * x.length + skipped) * channels),
            patches + n * terms() + (row * x.kernel + skipped) * channels, width * channels);
    });
  }

  // Each thread has whole images. It gets `work(part, first, count, patches)` for each few of their positions.
  template <class Work>
  void each_block(long threads, const Work& work) const {
    in_parallel(threads, [&](long part) {
      Scratch patches(kPatches * terms());
      const long last = images * (part + 1) / threads * positions();
      for (long first = images * part / threads * positions(); first < last; first += kPatches)
        work(part, first, least(kPatches, last - first), patches.next);
    });
  }

  void gather(long first, long count, float* patches) const;
};

template <bool adds>
[[gnu::always_inline]] inline void transfer(const float* from, float* to, long count) {
  long n = 0;
  for (; n + kLanes <= count; n += kLanes) {
    *(Vector*)(to + n) = adds ? *(Vector*)(to + n) + *(const Vector*)(from + n) : *(const Vector*)(from + n);
    asm("");  // or the compiler calls memcpy, which is slower for so few values
  }
  for (; n < count; n++) to[n] = adds ? to[n] + from[n] : from[n];
}

void Convolution::gather(long first, long count, float* patches) const {
  if (y.padding || x.padding) __builtin_memset(patches, 0, count * terms() * sizeof(float));
  each_stretch(first, count, patches, [](float* in, float* patch, long n) { transfer<false>(in, patch, n); });
}

[[gnu::noinline]] static void multiply_block(Matrix a, Matrix b, float* c, long rows, long terms, long columns) {
  (sparse::is_faster(a, rows, terms, columns) ? sparse::strip : strip)(a, b, {c, columns}, rows, terms, columns, 0, columns);
}

KERNEL(convolution_output, Convolution) {
  const long terms = op.terms(), outs = op.outs;
  op.each_block(threads, [&](long, long first, long count, float* patches) {
    op.gather(first, count, patches);
    multiply_block({patches, terms, 1}, {op.weight, outs, 1}, op.output + first * outs, count, terms, outs);
  });
  return true;
}

KERNEL(convolution_input_gradient, Convolution) {
  const long terms = op.terms(), size = op.y.length * op.x.length * op.channels, positions = op.positions();
  op.each_block(threads, [&](long, long first, long count, float* patches) {
    for (long image = (first + positions - 1) / positions; image * positions < first + count; image++)
      __builtin_memset(op.input + image * size, 0, size * sizeof(float));
    multiply_block(op.outputs(first), {op.weight, terms, 1}, patches, count, op.outs, terms);
    op.each_stretch(first, count, patches, [](float* in, float* patch, long n) { transfer<true>(patch, in, n); });
  });
  return true;
}

// At most sparse::kDepth positions, whose patches are read where they lie in the input.
struct InPlace {
  const Convolution& op;
  Matrix gradients;  // [out, position]
  const sparse::Bits* bits;  // [out]
  const float* corners[sparse::kDepth];

  // Adds strips of this many vectors to `sums` while they fit. Returns the first term that is left.
  template <long vectors>
  long add_strips(float* sums, long term) const {
    const long terms = op.terms(), stretch = op.x.kernel * op.channels, down = op.x.length * op.channels;
    for (; term + vectors * kLanes <= terms; term += vectors * kLanes) {
      long offsets[vectors];
      for (long v = 0, at = term; v < vectors; v++, at += kLanes) offsets[v] = at / stretch * down + at % stretch;
      for (long out = 0; out < op.outs; out++) {
        if (!bits[out]) continue;
        Vector kept[vectors] = {}, *const stored = (Vector*)(sums + out * terms + term);
        for (sparse::Bits left = bits[out]; left; left &= left - 1) {
          const long n = __builtin_ctzll(left);
          const float factor = *gradients.from(out, n).data;
#pragma GCC unroll 8
          for (long v = 0; v < vectors; v++) kept[v] += factor * *(const Vector*)(corners[n] + offsets[v]);
        }
#pragma GCC unroll 8
        for (long v = 0; v < vectors; v++) stored[v] += kept[v];
      }
    }
    return term;
  }
};

static void add_in_place(const Convolution& op, long first, long count, float* sums) {
  sparse::Bits bits[op.outs];
  for (const long last = first + count; first < last; first += sparse::kDepth) {
    const long depth = least(sparse::kDepth, last - first);
    InPlace block = {op, op.outputs(first).transposed(), bits};
    op.each_patch(first, depth, [&](long n, long corner, long, long) { block.corners[n] = op.input + corner; });
    for (long out = 0; out < op.outs; out += kLanes)
      sparse::find(block.gradients.from(out, 0), least(kLanes, op.outs - out), depth, bits + out);
    block.add_strips<1>(sums, block.add_strips<4>(sums, block.add_strips<8>(sums, 0)));
  }
}

KERNEL(convolution_weight_gradient, Convolution) {
  const long terms = op.terms(), size = op.outs * terms;
  Scratch scratch(2 * threads * size);
  float *const sums = scratch.zeros(threads * size), *const products = scratch.take(threads * size);
  const bool has_whole_vectors = !op.y.padding && !op.x.padding && op.x.kernel * op.channels % kLanes == 0;
  op.each_block(threads, [&](long part, long first, long count, float* patches) {
    if (has_whole_vectors && op.outs <= kFewOuts) return add_in_place(op, first, count, sums + part * size);
    op.gather(first, count, patches);
    multiply_block(op.outputs(first).transposed(), {patches, terms, 1}, products + part * size, op.outs, count, terms);
    transfer<true>(products + part * size, sums + part * size, size);
  });
  for (long part = 0; part < threads; part++)
    (part ? transfer<true> : transfer<false>)(sums + part * size, op.weight, size);
  return true;
}

// The first layer on a grid, whose planes are mostly zeros. It has `kLine` outputs, a stride of 1 and no
// padding, and its weights are [y, x, channel, out]. Calls `run(value, weights, outputs)` for each input that
// is not zero and each patch that holds it, with the indices of that term's weights and that patch's outputs.
template <class Run>
static void each_product(const Convolution& op, long part, long parts, const Run& run) {
  const Axis y = op.y, x = op.x;
  const long channels = op.channels, width = x.length * channels;
  for (long image = op.images * part / parts; image < op.images * (part + 1) / parts; image++)
    for (long i = 0; i < y.length; i++)
      for (long first = 0; first < width; first += sparse::kDepth) {
        const float* const input = op.input + (image * y.length + i) * width + first;
        sparse::Bits bits;
        sparse::find({input, width, 1}, 1, least(sparse::kDepth, width - first), &bits);
        for (; bits; bits &= bits - 1) {
          const long n = __builtin_ctzll(bits), j = (first + n) / channels, channel = (first + n) % channels;
          const float value = input[n];
          for (long row = -least(y.out_length - 1 - i, 0); row < least(y.kernel, i + 1); row++)
            for (long column = -least(x.out_length - 1 - j, 0); column < least(x.kernel, j + 1); column++)
              run(value, ((row * x.kernel + column) * channels + channel) * kLine,
                  ((image * y.out_length + i - row) * x.out_length + j - column) * kLine);
        }
      }
}

[[gnu::always_inline]] inline void add_line(float factor, const float* from, float* to) {
#pragma GCC unroll 2
  for (long n = 0; n < kLine; n += kLanes) *(Vector*)(to + n) += factor * *(const Vector*)(from + n);
}

KERNEL(grid_convolution_output, Convolution) {
  float *const weight = op.weight, *const output = op.output;
  in_parallel(threads, [&](long part) {
    const long size = op.positions() * kLine, first = op.images * part / threads, last = op.images * (part + 1) / threads;
    __builtin_memset(output + first * size, 0, (last - first) * size * sizeof(float));
    each_product(op, part, threads, [=](float value, long w, long o) { add_line(value, weight + w, output + o); });
  });
  return true;
}

KERNEL(grid_convolution_weight_gradient, Convolution) {
  const long size = op.terms() * kLine;
  Scratch scratch(threads * size);
  float *const sums = scratch.zeros(threads * size), *const gradient = op.output;
  in_parallel(threads, [&](long part) {
    float* const own = sums + part * size;
    each_product(op, part, threads, [=](float value, long w, long o) { add_line(value, gradient + o, own + w); });
  });
  for (long part = 0; part < threads; part++)
    (part ? transfer<true> : transfer<false>)(sums + part * size, op.weight, size);
  return true;
}

}  // namespace distrl
