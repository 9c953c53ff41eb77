// Reading an array at given indices.
#include "kernel.hpp"

namespace distrl {

constexpr long kAhead = 32;  // items. The source has usually left the nearer caches

struct Strided {
  char* data;
  Word strides[3];  // in bytes
  char* at(long i, long j) const { return data + i * strides[0] + j * strides[1]; }
};

// out[i, j, k] = source[i, j, k], moved on by index[i, j, k] times `step`. Each item has `bytes`.
struct Gather {
  Word shape[3];
  Strided out, source, index;
  Word step, lowest, length, bytes;  // an index is from `lowest` to below `length`, and from the end if negative
};

template <long fixed_bytes>
static bool copy_items(const Gather op) {
  for (long i = 0; i < op.shape[0]; i++)
    for (long j = 0; j < op.shape[1]; j++) {
      char *out = op.out.at(i, j), *source = op.source.at(i, j), *index = op.index.at(i, j);
      for (long k = 0; k < op.shape[2]; k++) {
        const Word place = *(const Word*)index;
        if (place < op.lowest || place >= op.length) return false;
        if (k + kAhead < op.shape[2])
          __builtin_prefetch(source + *(const Word*)(index + kAhead * op.index.strides[2]) * op.step);
        const char* item = source + (place < 0 ? place + op.length : place) * op.step;
        __builtin_memcpy(out, item, fixed_bytes ? fixed_bytes : op.bytes);
        out += op.out.strides[2], source += op.source.strides[2], index += op.index.strides[2];
      }
    }
  return true;
}

KERNEL(gather, Gather) {
  return (op.bytes == 4 ? copy_items<4> : op.bytes == 8 ? copy_items<8> : copy_items<0>)(op);
}

}  // namespace distrl
