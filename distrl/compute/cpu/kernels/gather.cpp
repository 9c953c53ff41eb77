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
static bool copy_items(const Gather the) {
  for (long i = 0; i < the.shape[0]; i++)
    for (long j = 0; j < the.shape[1]; j++) {
      char *out = the.out.at(i, j), *source = the.source.at(i, j), *index = the.index.at(i, j);
      for (long k = 0; k < the.shape[2]; k++) {
        const Word place = *(const Word*)index;
        if (place < the.lowest || place >= the.length) return false;
        if (k + kAhead < the.shape[2])
          __builtin_prefetch(source + *(const Word*)(index + kAhead * the.index.strides[2]) * the.step);
        const char* item = source + (place < 0 ? place + the.length : place) * the.step;
        __builtin_memcpy(out, item, fixed_bytes ? fixed_bytes : the.bytes);
        out += the.out.strides[2], source += the.source.strides[2], index += the.index.strides[2];
      }
    }
  return true;
}

KERNEL(gather, Gather) {
  return (the.bytes == 4 ? copy_items<4> : the.bytes == 8 ? copy_items<8> : copy_items<0>)(the);
}

}  // namespace distrl
