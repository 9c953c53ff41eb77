// A 2-D convolution and its gradients, as products with the input's patches. These skip zeros, which
// torch's convolutions do not. Images are [image, y, x, channel], and weights [out, y, x, channel].
#include "sparse.hpp"

namespace distrl {

constexpr long kPatches = 128;  // are taken at a time, so that they stay in a core's second cache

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

  // Calls `run(in_input, in_patches, count)` for each stretch of a patch that lies inside its image.
  template <class Run>
  void each_stretch(long first, long count, float* patches, const Run& run) const {
    long image = first / positions(), i = first / x.out_length % y.out_length, j = first % x.out_length;
    for (; count--; patches += terms()) {
      const long top = i * y.stride - y.padding, left = j * x.stride - x.padding;
      const long skipped = -least(left, 0), width = least(x.kernel, x.length - left) - skipped;
      for (long row = -least(top, 0); row < least(y.kernel, y.length - top); row++)
        run(input + ((image * y.length + top + row) * x.length + left + skipped) * channels,
            patches + (row * x.kernel + skipped) * channels, width * channels);
      if (++j == x.out_length) j = 0, i++;
      if (i == y.out_length) i = 0, image++;
    }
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
  (sparse::pays(a, rows, terms, columns) ? sparse::strip : strip)(a, b, {c, columns}, rows, terms, columns, 0, columns);
}

KERNEL(convolution_output, Convolution) {
  const long terms = the.terms(), outs = the.outs;
  the.each_block(threads, [&](long, long first, long count, float* patches) {
    the.gather(first, count, patches);
    multiply_block({patches, terms, 1}, {the.weight, outs, 1}, the.output + first * outs, count, terms, outs);
  });
  return true;
}

KERNEL(convolution_input_gradient, Convolution) {
  const long terms = the.terms(), size = the.y.length * the.x.length * the.channels, positions = the.positions();
  the.each_block(threads, [&](long, long first, long count, float* patches) {
    for (long image = (first + positions - 1) / positions; image * positions < first + count; image++)
      __builtin_memset(the.input + image * size, 0, size * sizeof(float));
    multiply_block(the.outputs(first), {the.weight, terms, 1}, patches, count, the.outs, terms);
    the.each_stretch(first, count, patches, [](float* in, float* patch, long n) { transfer<true>(patch, in, n); });
  });
  return true;
}

KERNEL(convolution_weight_gradient, Convolution) {
  const long terms = the.terms(), size = the.outs * terms;
  Scratch scratch(2 * threads * size);
  float *const sums = scratch.zeros(threads * size), *const products = scratch.take(threads * size);
  the.each_block(threads, [&](long part, long first, long count, float* patches) {
    the.gather(first, count, patches);
    multiply_block(the.outputs(first).transposed(), {patches, terms, 1}, products + part * size, the.outs, count, terms);
    transfer<true>(products + part * size, sums + part * size, size);
  });
  for (long part = 0; part < threads; part++)
    (part ? transfer<true> : transfer<false>)(sums + part * size, the.weight, size);
  return true;
}

}  // namespace distrl
