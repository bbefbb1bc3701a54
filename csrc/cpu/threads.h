// Loops on the caller's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <memory>

#include "sfi/sfi.h"

namespace sfi::cpu {

inline int32_t thread_count(const sfi_context& context) {
  return context.parallel_for ? std::max(context.threads, 1) : 1;
}

// The distance between the scratch floats of two threads. A processor fetches ahead of a walk, and
// would take lines from a neighbour that writes them, so a memory page lies between.
inline int64_t apart(int64_t floats) { return (floats + 15) / 16 * 16 + 1024; }

// Aligned floats for each of some threads. Only the ops outside the C API allocate.
class Scratch {
 public:
  explicit Scratch(int64_t floats, int64_t threads = 1)
      : each_(apart(floats) / 16), lines_(new Line[each_ * threads]) {}
  float* of(int64_t thread = 0) const { return lines_[thread * each_].floats; }

 private:
  struct alignas(64) Line {
    float floats[16];
  };
  int64_t each_;
  std::unique_ptr<Line[]> lines_;
};

// How many rows go through the scoring steps together. Few rows keep their temporaries in the
// processor's cache and the workspace small; enough of them keep every thread busy.
inline int64_t wave_rows(const sfi_context& context, int64_t batch) {
  return std::max<int64_t>(std::min<int64_t>(thread_count(context) / 2, batch), 1);
}

// Calls body(i, worker) for each i in [0, count). Workers take the next i as they become free.
// `bytes`, roughly the memory that the whole loop touches, keeps small loops on one thread.
template <class Body>
void for_each(const sfi_context& context, int64_t count, int64_t bytes, const Body& body) {
  constexpr int64_t kBytesPerWorker = 32 << 10;
  const int64_t workers =
      std::min({int64_t{thread_count(context)}, count, bytes / kBytesPerWorker});
  if (workers <= 1) {
    for (int64_t i = 0; i < count; ++i) body(i, 0);
    return;
  }
  std::atomic<int64_t> next{0};
  auto work = [&](int32_t worker) {
    for (int64_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < count;) body(i, worker);
  };
  context.parallel_for(
      context.pool, static_cast<int32_t>(workers),
      [](void* arg, int32_t worker) { (*static_cast<decltype(work)*>(arg))(worker); }, &work);
}

}  // namespace sfi::cpu
