// csrc/cuda/hw.h, emulated. Which lane holds which part of a fragment comes from CuTe's traits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cstring>

#include <cute/tensor.hpp>

#include "accesses.h"
#include "counting.h"
#include "machine.h"
#include "ordering.h"

#define SFI_DEVICE inline
#define SFI_JOIN(a, b) a##b
#define SFI_LOOP(line, count) if (const emulator::counting::Loop SFI_JOIN(loop, line){count}; true)
#define SFI_UNROLL_BY(count) SFI_LOOP(__LINE__, count)
#define SFI_UNROLL SFI_UNROLL_BY(0)
#define SFI_LINE int line = __builtin_LINE()
#define SFI_SITE const char *file = __builtin_FILE(), SFI_LINE

namespace sfi::cuda::hw {

using emulator::Access;

inline int thread() { return emulator::current.thread; }
inline int reread_thread() { return thread(); }
inline int block() { return emulator::current.block; }
inline int blocks() { return emulator::current.blocks; }

template <class T>
T* shared() {
  return static_cast<T*>(emulator::shared_memory());
}

template <class T>
T load(const T* from, SFI_LINE) {
  constexpr bool kIsIndex = std::is_same_v<T, int32_t> || std::is_same_v<T, uint8_t>;
  emulator::touch(from, sizeof(T), alignof(T), kIsIndex ? Access::kReadIndex : Access::kRead, line);
  return *from;
}

template <class T>
void store(T* to, T value, SFI_LINE) {
  emulator::touch(to, sizeof(T), alignof(T), Access::kWrite, line);
  *to = value;
}

// An atomic that a test has removed is a plain load and a plain store.
inline void touch_atomically(const void* to, size_t bytes, const char* file, int line) {
  const bool is_removed = emulator::ordering::is_removed(file, line);
  emulator::touch(to, bytes, bytes, is_removed ? Access::kWrite : Access::kAtomic, line);
}

template <class T>
void atomic_add(T* to, std::common_type_t<T> value, SFI_SITE) {
  touch_atomically(to, sizeof(T), file, line);
  *to += value;
}

inline void atomic_or(int32_t* to, int32_t value, SFI_SITE) {
  touch_atomically(to, 4, file, line);
  *to |= value;
}

inline int32_t take_ticket(int32_t* counter, SFI_SITE) {
  touch_atomically(counter, 4, file, line);
  emulator::counting::wait_for_memory();
  return (*counter)++;
}

// Blocks run one after another, so a wait that is not over would never end.
inline void wait_until(const int32_t* counter, int32_t count, SFI_SITE) {
  touch_atomically(counter, 4, file, line);
  if (*counter < count) emulator::trap("a wait for a block that has not started", line);
  emulator::ordering::observe_only(count);
  emulator::counting::wait_for_blocks(count);
}

inline void fence(SFI_SITE) {
  if (!emulator::ordering::is_removed(file, line)) emulator::ordering::fence();
  emulator::counting::wait_for_memory();
}

inline void sync_block(SFI_LINE) { emulator::meet_block(line); }

inline void sync_warp(SFI_LINE) {
  emulator::meet_warp(line, nullptr, [](void* const*) { emulator::pass_warp_barrier(); });
}

// `Operation::combine` gets every lane's operands, and leaves their results there.
template <class Operation>
void collectively(Operation& own, int line) {
  emulator::meet_warp(line, &own, [](void* const* data) {
    Operation::combine(reinterpret_cast<Operation* const*>(data));
  });
}

struct Ballot {
  uint32_t bits;
  static void combine(Ballot* const* lanes) {
    uint32_t all = 0;
    for (int i = 0; i < 32; ++i) all |= lanes[i]->bits << i;
    for (int i = 0; i < 32; ++i) lanes[i]->bits = all;
  }
};

inline uint32_t ballot(bool vote, SFI_LINE) {
  Ballot own{vote};
  collectively(own, line);
  return own.bits;
}

template <class T>
struct Shuffle {
  T value, result;
  int source;
  static void combine(Shuffle* const* lanes) {
    for (int i = 0; i < 32; ++i) lanes[i]->result = lanes[lanes[i]->source]->value;
  }
};

template <class T>
T shuffle(T value, int lane, SFI_LINE) {
  if (lane < 0 || lane >= 32) emulator::trap("shuffle from outside the warp", line);
  Shuffle<T> own{value, value, lane};
  collectively(own, line);
  return own.result;
}

struct Sum {
  int32_t value;
  static void combine(Sum* const* lanes) {
    int32_t all = 0;
    for (int i = 0; i < 32; ++i) all += lanes[i]->value;
    for (int i = 0; i < 32; ++i) lanes[i]->value = all;
  }
};

inline int32_t sum_lanes(int32_t value, SFI_LINE) {
  Sum own{value};
  collectively(own, line);
  return own.value;
}

inline uint32_t pick_bytes(uint32_t word, uint32_t picks) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (uint64_t{word} >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}

inline uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  const auto half = [&](int shift) {
    const auto widen = [&](uint32_t x) { return cute::bfloat16_t::bitcast(x >> shift & 0xffff); };
    return uint32_t{(widen(a) * widen(b)).raw()} << shift;
  };
  return half(0) | half(16);
}

inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

template <class T>
void copy_async(T* to, const T* from, bool valid, SFI_LINE) {
  emulator::start_copy(to, from, sizeof(T), valid, line);
}
using emulator::commit_copies;

template <int Pending>
void wait_copies() {
  emulator::land_copies(Pending);
}

// A CuTe layout of (lane, value) as a table, for values of `Unit` of the layout's own.
template <class Layout, int Values, int Unit = 1>
inline const auto kPlaces = [] {
  std::array<std::array<int, Values>, 32> table;
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < Values; ++i) table[lane][i] = Layout{}(lane, i * Unit) / Unit;
  }
  return table;
}();

template <class Atom>
struct LoadMatrices {
  uint16_t values[8];
  static void combine(LoadMatrices* const* lanes) {
    const auto& from = kPlaces<typename cute::Copy_Traits<Atom>::SrcLayout, 8, 16>;
    const auto& to = kPlaces<typename cute::Copy_Traits<Atom>::DstLayout, 8, 16>;
    uint16_t all[256];
    for (int i = 0; i < 256; ++i) all[from[i / 8][i % 8]] = lanes[i / 8]->values[i % 8];
    for (int i = 0; i < 256; ++i) lanes[i / 8]->values[i % 8] = all[to[i / 8][i % 8]];
  }
};

template <class Atom>
void load_matrices(const uint4* row, uint32_t (&to)[4], SFI_LINE) {
  if (!emulator::is_shared(row)) emulator::trap("ldmatrix outside shared memory", line);
  emulator::touch(row, 16, 16, Access::kRead, line);
  LoadMatrices<Atom> own;
  std::memcpy(own.values, row, 16);
  collectively(own, line);
  std::memcpy(to, own.values, 16);
}

template <class Atom>
struct Mma {
  using Traits = cute::MMA_Traits<Atom>;
  float* c;
  const uint32_t* a;
  uint32_t b[2];

  static float widen(const uint32_t* pairs, int i) {
    static const auto table = [] {
      std::array<float, 1 << 16> all;
      for (int bits = 0; bits < 1 << 16; ++bits)
        all[bits] = Traits::ValTypeA::bitcast(static_cast<uint16_t>(bits));
      return all;
    }();
    return table[pairs[i / 2] >> i % 2 * 16 & 0xffff];
  }

  // The layouts number A as m + 16 k, B as n + 8 k and C as m + 16 n.
  static void combine(Mma* const* lanes) {
    const auto& in_a = kPlaces<typename Traits::ALayout, 8>;
    const auto& in_b = kPlaces<typename Traits::BLayout, 4>;
    const auto& in_c = kPlaces<typename Traits::CLayout, 4>;
    float left[256], right[128], product[128] = {};
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 8; ++i) left[in_a[lane][i]] = widen(lanes[lane]->a, i);
      for (int i = 0; i < 4; ++i) right[in_b[lane][i]] = widen(lanes[lane]->b, i);
    }
    for (int n = 0; n < 8; ++n) {
      for (int k = 0; k < 16; ++k) {
        for (int m = 0; m < 16; ++m) product[m + 16 * n] += left[m + 16 * k] * right[n + 8 * k];
      }
    }
    for (int i = 0; i < 128; ++i) lanes[i / 4]->c[i % 4] += product[in_c[i / 4][i % 4]];
  }
};

template <class Atom>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, SFI_LINE) {
  Mma<Atom> own{c, a, {b0, b1}};
  collectively(own, line);
}

}  // namespace sfi::cuda::hw
