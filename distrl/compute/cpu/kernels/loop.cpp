// Fused element-wise operations. A loop takes a block of its arrays at a time through all of its steps, so
// the values between them stay in the L1 cache, and choosing each step costs little beside its work.
#include "kernel.hpp"

namespace distrl {

constexpr long kBlock = 512;
constexpr long kLongRow = 128;  // a block of one such row is better than filling it with a repeated number
constexpr long kCachedValues = 1 << 20;  // fewer stay near enough, and prefetching them costs time

// A block of floats, which also stand for booleans, or of int64. Stride 0 repeats one vector or integer.
struct Register {
  void* data;
  long stride;
};

struct Step {
  void (*apply)(const Step&, const Register*, long count);
  Word out, in[3];
};

#define STEP(name) EXPORT void step_##name(const Step& step, const Register* registers, long count)
#define ELEMENTWISE(name, In, Out, lanes, formula)                                            \
  STEP(name) {                                                                                \
    const Register x = registers[step.in[0]], y = registers[step.in[1]], z = registers[step.in[2]]; \
    const In *at_a = (In*)x.data, *at_b = (In*)y.data, *at_c = (In*)z.data;                   \
    for (Out* out = (Out*)registers[step.out].data; count > 0; count -= lanes) {              \
      const In a = *at_a, b = *at_b, c = *at_c;                                               \
      *out++ = formula;                                                                       \
      at_a += x.stride, at_b += y.stride, at_c += z.stride;                                   \
    }                                                                                         \
  }
#define FLOATS(name, formula) ELEMENTWISE(name, Vector, Vector, kLanes, formula)
#define INTEGERS(name, formula) ELEMENTWISE(name##_integers, Word, Word, 1, formula)
#define COMPARISON(name, test)                  \
  FLOATS(name, (test) ? splat(1) : Vector{}) \
  ELEMENTWISE(name##_integers, Word, float, 1, test)

typedef __UINT64_TYPE__ Unsigned;  // wraps around, as torch's integers do

FLOATS(copy, a)
FLOATS(add, a + b)
FLOATS(subtract, a - b)
FLOATS(multiply, a* b)
FLOATS(divide, a / b)
FLOATS(maximum, larger(a, b))
FLOATS(minimum, a != a ? a : a < b ? a : b)
FLOATS(abs, (Vector)((Integers)a & 0x7fffffff))
FLOATS(where, a != 0 ? b : c)
FLOATS(lerp, c < 0.5f ? a + c * (b - a) : b - (1 - c) * (b - a))
FLOATS(relu, relu(a))
FLOATS(threshold_backward, b <= c ? Vector{} : a)
FLOATS(tanh_backward, a*(1 - b * b))
FLOATS(sqrt, sqrt(a))
FLOATS(exp, exp<false>(a))
FLOATS(expm1, exp<true>(a))
FLOATS(log, log(a))
FLOATS(tanh, clamped(tanh(a), -1, 1))
FLOATS(sigmoid, 1 / (1 + exp<false>(-a)))
INTEGERS(copy, a)
INTEGERS(add, (Unsigned)a + b)
INTEGERS(subtract, (Unsigned)a - b)
INTEGERS(multiply, (Unsigned)a* b)
INTEGERS(maximum, a > b ? a : b)
INTEGERS(minimum, a < b ? a : b)
INTEGERS(where, a ? b : c)
INTEGERS(floor_divide, a / b - (a % b < 0))  // by a positive number
COMPARISON(less, a < b)
COMPARISON(at_most, a <= b)
COMPARISON(equal, a == b)
COMPARISON(unequal, a != b)
ELEMENTWISE(to_float, Word, float, 1, a)
ELEMENTWISE(to_integer, float, Word, 1, a)

// An array in memory that a register stands for.
struct Binding {
  char* data;
  Word strides[4], size;  // in elements, and an element's bytes: 1 for a boolean, 4 for a float, 8 for an int64
  Word is_read, is_written;
};

struct Loop {
  Word shape[4], bindings, registers, steps;  // the bindings follow, and then the steps
};

struct Block {
  long rows, columns;
  bool operator==(const Block& other) const { return rows == other.rows && columns == other.columns; }
};

inline void widen(const unsigned char* __restrict bytes, float* __restrict floats) {
  for (long lane = 0; lane < kLanes; lane++) floats[lane] = bytes[lane];  // which the compiler vectorises
}

template <class Stored, class Held>
inline void move(bool loads, Stored* memory, long down, long across, Held* kept, Block block) {
  for (long i = 0; i < block.rows; i++, memory += down, kept += block.columns) {
    long j = 0;
    if constexpr (sizeof(Stored) == sizeof(float)) {
      if (loads && across == 0)  // runs over into the next row, which is filled later
        for (; j < block.columns; j += kLanes) *(Vector*)(kept + j) = splat(*memory);
      for (; across == 1 && j + kLanes <= block.columns; j += kLanes)
        *(Vector*)((loads ? kept : memory) + j) = *(Vector*)((loads ? memory : kept) + j);
    } else if constexpr (sizeof(Stored) == 1) {
      for (; loads && across == 1 && j + kLanes <= block.columns; j += kLanes) widen(memory + j, kept + j);
    }
    if (loads)
      for (; j < block.columns; j++) kept[j] = memory[j * across];
    else
      for (; j < block.columns; j++) memory[j * across] = kept[j];
  }
}

[[gnu::noinline]] static void move(bool loads, const Binding& array, char* place, void* kept, Block block) {
  const long down = array.strides[2], across = array.strides[3];
  if (array.size == 4) move(loads, (float*)place, down, across, (float*)kept, block);
  else if (array.size == 8) move(loads, (Word*)place, down, across, (Word*)kept, block);
  else move(loads, (unsigned char*)place, down, across, (float*)kept, block);
}

// Runs the blocks from `first` to `last`. Each is a piece of one row, or `height` whole rows.
static void run_blocks(const Loop& op, long height, long first, long last) {
  const Binding* const arrays = (const Binding*)(&op + 1);
  const Step* const steps = (const Step*)(arrays + op.bindings);
  constexpr long kRoom = 2 * kBlock + kLine;
  Scratch scratch(op.registers * kRoom);
  Register registers[op.registers];
  char* places[op.registers];
  for (long r = 0; r < op.registers; r++) registers[r] = {scratch.next + r * kRoom, 1}, places[r] = nullptr;
  const long rows = op.shape[2], columns = op.shape[3];
  const long wide = (columns + kBlock - 1) / kBlock, high = (rows + height - 1) / height;
  const bool prefetches = op.bindings * rows * columns >= kCachedValues;
  long at[] = {first / wide / high / op.shape[1], first / wide / high % op.shape[1],
               first / wide % high * height, first % wide * kBlock};
  for (Block before = {}; first < last; first++) {
    const Block block = {least(height, rows - at[2]), least(kBlock, columns - at[3])};
    const long count = block.rows * block.columns;
    for (long r = 0; r < op.bindings; r++) {
      const Binding& array = arrays[r];
      const Word* const by = array.strides;
      char* const place = array.data + (at[0] * by[0] + at[1] * by[1] + at[2] * by[2] + at[3] * by[3]) * array.size;
      if (place == places[r] && block == before) continue;  // it is repeated, and loaded already
      places[r] = place;
      const bool is_dense = by[3] == 1 && (block.rows == 1 || by[2] == columns);
      const bool is_single = by[3] == 0 && (block.rows == 1 || by[2] == 0) && !array.is_written;
      if (is_dense && (array.size == 8 || (array.size == 4 && count % kLanes == 0))) {
        registers[r] = {place, 1};
        continue;
      }
      registers[r] = {scratch.next + r * kRoom, !is_single};
      if (array.is_read) move(true, array, place, registers[r].data, is_single ? Block{1, array.size == 8 ? 1 : kLanes} : block);
    }
    for (long s = 0; s < op.steps; s++) {
      // Each step prefetches a share of the next block, which then arrives while the others compute.
      for (long r = s; prefetches && r < op.bindings; r += op.steps)
        if (registers[r].data == places[r])
          for (long n = count; n < 2 * count; n += kLine) __builtin_prefetch((float*)places[r] + n);
      steps[s].apply(steps[s], registers, count);
    }
    for (long r = 0; r < op.bindings; r++)
      if (arrays[r].is_written && registers[r].data != places[r])
        move(false, arrays[r], places[r], registers[r].data, block);
    before = block;
    if ((at[3] += kBlock) < columns) continue;
    if (at[3] = 0; (at[2] += height) < rows) continue;
    if (at[2] = 0; ++at[1] == op.shape[1]) at[1] = 0, at[0]++;
  }
}

KERNEL(loop, Loop) {
  const long planes = op.shape[0] * op.shape[1], rows = op.shape[2], columns = op.shape[3];
  long height = columns < kBlock ? kBlock / columns : 1;
  if (height > kLanes) height -= height % kLanes;  // whole vectors need no copy
  for (long r = 0; r < op.bindings && columns >= kLongRow && columns % kLanes == 0; r++)
    if (const Word* by = ((const Binding*)(&op + 1))[r].strides; by[2] && !by[3]) height = 1;
  const long blocks = planes * ((rows + height - 1) / height) * ((columns + kBlock - 1) / kBlock);
  const long parts = planes * rows * columns < kMinSharedValues ? 1 : threads;
  in_parallel(parts, [&](long part) { run_blocks(op, height, blocks * part / parts, blocks * (part + 1) / parts); });
  return true;
}

}  // namespace distrl
