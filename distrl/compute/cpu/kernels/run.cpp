// The entry point: calls one kernel after another.
#include "kernel.hpp"

namespace distrl {

OpenMp open_mp;

// Each call is a kernel's address, the number of words in its arguments, and those.
EXPORT bool run(const Word* call, const Word* end, int threads) {
  for (; call < end; call += 2 + call[1])
    if (!((bool (*)(const Word*, long))call[0])(call + 2, least(threads, kMaxThreads))) return false;
  return true;
}

}  // namespace distrl
