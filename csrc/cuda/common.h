// What all kernels share: tensor access, number formats, reductions and fault reports.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/backend.h"
#include "common/counters.h"
#include "common/fp8.h"
#include "cuda/hw.h"

namespace sfi::cuda {

constexpr int kWarp = 32;
constexpr float kInf = INFINITY, kNan = NAN;

template <class T>
SFI_DEVICE T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
SFI_DEVICE T greater(T a, T b) {
  return a > b ? a : b;
}

SFI_DEVICE int lane() { return hw::thread() & (kWarp - 1); }
SFI_DEVICE int warp() { return static_cast<uint32_t>(hw::thread()) / kWarp; }

template <class T>
SFI_DEVICE T read(const sfi_tensor& t, int64_t i, int64_t j = 0, int64_t k = 0) {
  return hw::load(at<T>(t, i, j, k));
}

SFI_DEVICE bool row_enabled(const sfi_tensor& rows, int b) {
  return !present(rows) || read<uint8_t>(rows, b);
}

SFI_DEVICE void report(int32_t* fault, sfi_fault kind) {
  if (fault) hw::atomic_or(fault, kind);
}

SFI_DEVICE bool within(int32_t value, int64_t limit) { return value >= 0 && value <= limit; }

// The entry of `selection` that belongs to row b, or -1 if there is none.
SFI_DEVICE int32_t checked_slot(const StepInfo& step, const sfi_tensor& selection, int b) {
  if (!present(step.slots)) return b;
  const int32_t slot = read<int32_t>(step.slots, b);
  return within(slot, selection.shape[0] - 1) ? slot : -1;
}

SFI_DEVICE void count(const StepInfo& step, sfi_counter counter, int64_t amount) {
  if (present(step.counters)) hw::atomic_add(at<int64_t>(step.counters, counter), amount);
}

// Whether `index` may stand after `previous` in a list, where -1 pads the end.
SFI_DEVICE bool index_is_good(int32_t index, int32_t previous, bool first, int32_t seq_len) {
  if (index == -1) return true;
  return index >= 0 && index < seq_len && (first || (previous >= 0 && previous < index));
}

// The block's threads share a list, and call use(index) for its entries. Some of them are -1.
template <int Threads, class Use>
SFI_DEVICE void for_entries(const sfi_tensor& lists, int b, int h, Use use) {
  constexpr int kBatch = 8;  // loads that a thread has in flight
  const auto size = static_cast<int32_t>(present(lists) ? lists.shape[2] : 0);
  const int32_t* list = at<int32_t>(lists, b, h);
  for (int32_t base = hw::thread(); base < size; base += kBatch * Threads) {
    int32_t indices[kBatch];
    SFI_UNROLL
    for (int i = 0; i < kBatch; ++i)
      indices[i] = base + i * Threads < size ? hw::load(list + base + i * Threads) : -1;
    SFI_UNROLL
    for (const int32_t index : indices) use(index);
  }
}

// The key or value at a position of a row, or null if its page is bad.
SFI_DEVICE const char* checked_token(const sfi_tensor& pool, const sfi_tensor& block_table, int b,
                                     int h, int32_t position) {
  const auto page_size = static_cast<int32_t>(pool.shape[1]);
  const int32_t page = read<int32_t>(block_table, b, position / page_size);
  return within(page, pool.shape[0] - 1) ? at(pool, page, position % page_size, h) : nullptr;
}

SFI_DEVICE const char* checked_key(const sfi_cache& cache, int b, int h, int32_t position) {
  return checked_token(cache.k, cache.block_table, b, h, position);
}

// The factor of a token's key, or of its value. It is 1 without scales, and on a bad page.
SFI_DEVICE float checked_scale(const sfi_tensor& scales, const sfi_tensor& block_table, int b,
                               int h, int32_t position, bool of_value = false) {
  const char* pair = present(scales) ? checked_token(scales, block_table, b, h, position) : nullptr;
  return pair ? hw::load(reinterpret_cast<const float*>(pair) + of_value) : 1;
}

// e^x on the special function unit.
SFI_DEVICE float fast_exp(float x) { return exp2f(x * 1.44269504f); }

SFI_DEVICE void add_scaled(float4& sum, float weight, float4 x) {
  sum = {sum.x + weight * x.x, sum.y + weight * x.y, sum.z + weight * x.z, sum.w + weight * x.w};
}

// Combines the `Width` neighbouring lanes; each of them gets the result.
template <int Width = kWarp, class T, class Op>
SFI_DEVICE T warp_reduce(T value, Op op) {
  SFI_UNROLL
  for (int distance = Width / 2; distance > 0; distance /= 2) {
    value = op(value, hw::shuffle(value, lane() ^ distance));
  }
  return value;
}

template <int Width = kWarp, class T>
SFI_DEVICE T warp_sum(T value) {
  return warp_reduce<Width>(value, [](T a, T b) { return a + b; });
}

template <int Width = kWarp>
SFI_DEVICE float warp_max(float value) {
  return warp_reduce<Width>(value, [](float a, float b) { return fmaxf(a, b); });
}

// The sum over this lane and all lower ones.
template <class T>
SFI_DEVICE T warp_scan(T value) {
  SFI_UNROLL
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const T lower = hw::shuffle(value, (lane() - distance) & (kWarp - 1));
    if (lane() >= distance) value += lower;
  }
  return value;
}

// Every thread gets the sum. `scratch` holds one T for each warp, and is free again on return.
template <int Threads, class T>
SFI_DEVICE T block_sum(T value, T* scratch) {
  value = warp_sum(value);
  if (lane() == 0) hw::store(scratch + warp(), value);
  hw::sync_block();
  value = lane() < Threads / kWarp ? hw::load(scratch + lane()) : T{};
  hw::sync_block();
  return warp_sum(value);
}

// True in the last of `blocks` blocks to get here, which may then read what the others wrote
// before. `counter` starts at 0, and `flag` is in shared memory.
SFI_DEVICE bool finishes_last(int32_t* counter, int32_t blocks, int32_t* flag) {
  hw::sync_block();  // so that the fence covers all threads' writes
  if (hw::thread() == 0) {
    hw::fence();
    const bool is_last = hw::take_ticket(counter) == blocks - 1;
    if (is_last) hw::fence();
    hw::store(flag, int32_t{is_last});
  }
  hw::sync_block();  // the flag is there
  return hw::load(flag);
}

// The terms of a softmax so far add up to sum * e^max. A finite start spares every special case.
struct alignas(8) Softmax {
  float max = -FLT_MAX, sum = 0;

  SFI_DEVICE void add(Softmax other) {
    const float top = fmaxf(max, other.max);
    sum = sum * fast_exp(max - top) + other.sum * fast_exp(other.max - top);
    max = top;
  }

  template <int Width = kWarp>
  SFI_DEVICE Softmax across_lanes() const {
    const float top = warp_max<Width>(max);
    return {top, warp_sum<Width>(sum * fast_exp(max - top))};
  }

  SFI_DEVICE float lse() const { return max + logf(sum); }
  SFI_DEVICE float inverse() const { return sum == 0 ? 0 : 1 / sum; }
};

template <class To, class From>
SFI_DEVICE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

// Two 16-bit numbers in a register, the first in its low half.
SFI_DEVICE uint32_t narrow_pair(int32_t dtype, float a, float b) {
  return dtype == SFI_FLOAT16 ? bit_cast<uint32_t>(__floats2half2_rn(a, b))
                              : bit_cast<uint32_t>(__floats2bfloat162_rn(a, b));
}

SFI_DEVICE float2 widen_pair(int32_t dtype, uint32_t pair) {
  return dtype == SFI_FLOAT16 ? __half22float2(bit_cast<__half2>(pair))
                              : __bfloat1622float2(bit_cast<__nv_bfloat162>(pair));
}

// The fp8 code in the top byte of `word`.
SFI_DEVICE float widen_code(uint32_t word) {
  return bit_cast<float>(bit_cast<int32_t>(word) >> 4 & 0x87f00000) * kFp8Shortfall;
}

// Of a number up to kFp8Largest.
SFI_DEVICE uint32_t narrow_code(float x) {
  const uint32_t size = bit_cast<uint32_t>(fabsf(x)), sign = bit_cast<uint32_t>(x) >> 24 & 0x80;
  const uint32_t code = (size - (120u << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
  return fabsf(x) >= kFp8LeastNormal ? code | sign : 0;
}

template <int32_t Code>
struct KnownDtype {
  SFI_DEVICE constexpr operator int32_t() const { return Code; }
};

// Compiles `body` for each dtype, so that its loops do not ask again.
template <class Body>
SFI_DEVICE void with_dtype(int32_t dtype, Body body) {
  if (dtype == SFI_BFLOAT16) return body(KnownDtype<SFI_BFLOAT16>{});
  if (dtype == SFI_FLOAT16) return body(KnownDtype<SFI_FLOAT16>{});
  body(KnownDtype<SFI_FLOAT32>{});
}

template <class Body>
SFI_DEVICE void with_cache_dtype(int32_t dtype, Body body) {
  dtype == SFI_FLOAT8_E4M3 ? body(KnownDtype<SFI_FLOAT8_E4M3>{}) : with_dtype(dtype, body);
}

// The loads give an fp8 row's codes, without their scale.
SFI_DEVICE float load_channel(int32_t dtype, const char* row, int channel) {
  if (dtype == SFI_FLOAT8_E4M3)
    return widen_code(static_cast<uint32_t>(hw::load(row + channel)) << 24);
  if (dtype == SFI_FLOAT32) return hw::load(reinterpret_cast<const float*>(row) + channel);
  return widen_pair(dtype, hw::load(reinterpret_cast<const uint16_t*>(row) + channel)).x;
}

// `channel` is a multiple of 8.
SFI_DEVICE void load_eight(int32_t dtype, const char* row, int channel, float (&to)[8]) {
  const auto put = [&](int pair, float2 x) { to[2 * pair] = x.x, to[2 * pair + 1] = x.y; };
  if (dtype == SFI_FLOAT32) {
    const float4* from = reinterpret_cast<const float4*>(row) + channel / 4;
    const float4 a = hw::load(from), b = hw::load(from + 1);
    put(0, {a.x, a.y}), put(1, {a.z, a.w}), put(2, {b.x, b.y}), put(3, {b.z, b.w});
    return;
  }
  if (dtype == SFI_FLOAT8_E4M3) {
    const uint2 codes = hw::load(reinterpret_cast<const uint2*>(row) + channel / 8);
    SFI_UNROLL
    for (int i = 0; i < 8; ++i) to[i] = widen_code((i < 4 ? codes.x : codes.y) << (24 - i % 4 * 8));
    return;
  }
  const uint4 x = hw::load(reinterpret_cast<const uint4*>(row) + channel / 8);
  put(0, widen_pair(dtype, x.x)), put(1, widen_pair(dtype, x.y));
  put(2, widen_pair(dtype, x.z)), put(3, widen_pair(dtype, x.w));
}

SFI_DEVICE void load_eight(int32_t dtype, const char* row, float scale, int channel,
                           float (&to)[8]) {
  load_eight(dtype, row, channel, to);
  SFI_UNROLL
  for (float& x : to) x *= dtype == SFI_FLOAT8_E4M3 ? scale : 1;
}

SFI_DEVICE void store_pair(int32_t dtype, char* row, int channel, float a, float b) {
  if (dtype == SFI_FLOAT32) return hw::store(reinterpret_cast<float2*>(row) + channel / 2, {a, b});
  hw::store(reinterpret_cast<uint32_t*>(row) + channel / 2, narrow_pair(dtype, a, b));
}

// Rows move in pieces of 16 bytes.
inline void require_aligned(const char* name, const sfi_tensor& t) {
  int64_t bits = reinterpret_cast<intptr_t>(t.data);
  for (int i = 0; i + 1 < t.ndim; ++i) bits |= t.shape[i] > 1 ? byte_stride(t, i) : 0;
  require(bits % 16 == 0, name, " must have its address and strides aligned to 16 bytes on CUDA");
}

}  // namespace sfi::cuda
