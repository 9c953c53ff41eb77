// What all kernels share: their signature, torch's threads, and scratch memory.
#pragma once

#include "vectors.hpp"

// A kernel's arguments are a struct of 64-bit words, which instructions.py writes. It returns whether it
// succeeded.
#define EXPORT extern "C" __attribute__((visibility("default")))
#define KERNEL(name, Arguments) EXPORT bool name(const Arguments& op, long threads)

namespace distrl {

typedef __INT64_TYPE__ Word;

constexpr long kMaxThreads = 64;
constexpr long kMinSharedValues = 1 << 15;  // a pass over fewer is done before a second thread wakes

// The OpenMP runtime that torch has loaded. A second one would bring threads that compete with torch's.
struct OpenMp {
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);
  int (*thread)(), (*threads)();
};
EXPORT OpenMp open_mp;

// Calls `work(part)` for each part, and in the same thread for the same part each time.
template <class Work>
inline void in_parallel(long parts, const Work& work) {
  struct Job {
    const Work& work;
    long parts;
    bool is_shared;
  } job{work, parts, parts > 1 && open_mp.parallel};
  void (*const run)(void*) = [](void* data) __attribute__((noinline)) {
    const Job& job = *(Job*)data;
    const long step = job.is_shared ? open_mp.threads() : 1;
    for (long part = job.is_shared ? open_mp.thread() : 0; part < job.parts; part += step) job.work(part);
  };
  job.is_shared ? open_mp.parallel(run, &job, parts, 0) : run(&job);
}

// Floats, in pieces that start at lines of the cache if their sizes are whole lines.
struct Scratch {
  explicit Scratch(long size) : whole((float*)__builtin_malloc((size + kLine) * sizeof(float))) {
    next = whole + -(__UINTPTR_TYPE__)whole / sizeof(float) % kLine;
  }
  ~Scratch() { __builtin_free(whole); }
  float* take(long size) { return (next += size) - size; }
  float* zeros(long size) { return (float*)__builtin_memset(take(size), 0, size * sizeof(float)); }
  float *whole, *next;
};

}  // namespace distrl
