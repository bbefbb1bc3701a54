// Threads that stay together for the many short loops of a decode step.
//
// The leader offers each loop's tasks, and takes those that nobody else has. So a loop has no
// barrier: a helper that the system has put aside holds nobody up, unless it is inside a task.
#pragma once

#include <atomic>
#include <exception>
#include <thread>

#include "sfi/sfi.h"

namespace sfi::cpu {

class Team {
 public:
  explicit Team(const sfi_context& threads) : threads_(threads) {}

  // Calls `lead` with a context whose loops the other threads help with.
  template <class Lead>
  void run(const Lead& lead) {
    sfi_context own = threads_;
    own.pool = this;
    own.parallel_for = [](void* team, int32_t count, Task task, void* arg) {
      static_cast<Team*>(team)->loop(count, task, arg);
    };
    auto member = [&](int32_t number) {
      if (number > 0) return help();
      guarded([&] { lead(own); });
      is_over_.store(true, std::memory_order_release);
    };
    threads_.parallel_for(
        threads_.pool, threads_.threads,
        [](void* arg, int32_t number) { (*static_cast<decltype(member)*>(arg))(number); }, &member);
    if (error_) std::rethrow_exception(error_);
  }

 private:
  using Task = void (*)(void*, int32_t);

  void loop(int32_t count, Task task, void* arg) {
    task_ = task, arg_ = arg;
    unfinished_.store(count, std::memory_order_relaxed);
    offered_.store(count, std::memory_order_release);
    while (take_task()) continue;
    for (int polls = 0; unfinished_.load(std::memory_order_acquire);) pause(polls);
    if (has_failed_.load(std::memory_order_acquire)) std::rethrow_exception(error_);
  }

  void help() {
    for (int polls = 0; !is_over_.load(std::memory_order_acquire);) {
      if (take_task()) {
        polls = 0;
      } else {
        pause(polls);
      }
    }
  }

  bool take_task() {
    int32_t left = offered_.load(std::memory_order_relaxed);
    while (left && !offered_.compare_exchange_weak(left, left - 1, std::memory_order_acquire))
      continue;
    if (!left) return false;
    guarded([&] { task_(arg_, left - 1); });
    unfinished_.fetch_sub(1, std::memory_order_release);
    return true;
  }

  // After a few microseconds it gives its core to whoever else wants it.
  static void pause(int& polls) {
    if (++polls > 200) return std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  template <class Body>
  void guarded(const Body& body) {
    try {
      body();
    } catch (...) {
      if (!has_failed_.exchange(true)) error_ = std::current_exception();
    }
  }

  const sfi_context threads_;
  Task task_ = nullptr;
  void* arg_ = nullptr;
  std::atomic<int32_t> offered_{0}, unfinished_{0};
  std::atomic<bool> is_over_{false}, has_failed_{false};
  std::exception_ptr error_;
};

}  // namespace sfi::cpu
