// The hardware's primitives. Kernels touch memory and each other only through these, so that the
// emulator in python_tests/ can run them by replacing this header and launch.h.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>

#define SFI_DEVICE __device__ __forceinline__
#define SFI_UNROLL _Pragma("unroll")
#define SFI_PRAGMA(text) _Pragma(#text)
#define SFI_UNROLL_BY(count) SFI_PRAGMA(unroll count)

namespace sfi::cuda::hw {

// The compiler cannot move what is derived from this out of a loop, where it would hold registers.
SFI_DEVICE int reread_thread() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}
#ifdef SFI_LOOPS_OVER_TASKS
SFI_DEVICE int thread() { return reread_thread(); }
#else
SFI_DEVICE int thread() { return threadIdx.x; }
#endif
SFI_DEVICE int block() { return blockIdx.x; }
SFI_DEVICE int blocks() { return gridDim.x; }

template <class T>
SFI_DEVICE T* shared() {
  extern __shared__ __align__(128) char memory[];
  return reinterpret_cast<T*>(memory);
}

template <class T>
SFI_DEVICE T load(const T* from) {
  return *from;
}

template <class T>
SFI_DEVICE void store(T* to, T value) {
  *to = value;
}

SFI_DEVICE void atomic_add(int32_t* to, int32_t value) { atomicAdd(to, value); }
SFI_DEVICE void atomic_add(int64_t* to, int64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(value));
}
SFI_DEVICE void atomic_or(int32_t* to, int32_t value) { atomicOr(to, value); }

// Adds 1, and returns what was there.
SFI_DEVICE int32_t take_ticket(int32_t* counter) { return atomicAdd(counter, 1); }

// Returns when the counter has reached `count`. Hazard: only blocks that have started may be
// awaited.
SFI_DEVICE void wait_until(const int32_t* counter, int32_t count) {
  while (*static_cast<const volatile int32_t*>(counter) < count) __nanosleep(32);
}

// Orders this thread's accesses before it and after it, for the whole device.
SFI_DEVICE void fence() { __threadfence(); }

// Every thread of the block, or for the others every lane of the warp, must take part.
SFI_DEVICE void sync_block() { __syncthreads(); }
SFI_DEVICE void sync_warp() { __syncwarp(); }
SFI_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }
SFI_DEVICE int32_t sum_lanes(int32_t value) { return __reduce_add_sync(~0u, value); }

template <class T>
SFI_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0u, value, lane);
}

// Nibble i of `picks` names the byte of `word` that becomes byte i. From 4 to 7 it gives zero.
SFI_DEVICE uint32_t pick_bytes(uint32_t word, uint32_t picks) {
  return __byte_perm(word, 0, picks);
}

// Two products of bf16, whose factors may be subnormal.
SFI_DEVICE uint32_t multiply_bf16(uint32_t a, uint32_t b) {
  const __nv_bfloat162 product =
      __hmul2(reinterpret_cast<__nv_bfloat162&>(a), reinterpret_cast<__nv_bfloat162&>(b));
  return reinterpret_cast<const uint32_t&>(product);
}

SFI_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }

// Starts a copy to shared memory. If not `valid`, it reads nothing and writes zeros. CuTe's atoms
// would add a hint to fetch 128 bytes, where a gather of fp8 scales needs one sector of 32.
SFI_DEVICE void copy_async(uint4* to, const uint4* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(valid ? 16 : 0));
}
SFI_DEVICE void copy_async(float* to, const float* from, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;"
               :
               : "r"(cute::cast_smem_ptr_to_uint(to)), "l"(from), "r"(valid ? 4 : 0));
}
SFI_DEVICE void commit_copies() { cute::cp_async_fence(); }

// Returns when at most `Pending` of this thread's committed groups are unfinished. Other threads'
// copies need a barrier as well.
template <int Pending>
SFI_DEVICE void wait_copies() {
  cute::cp_async_wait<Pending>();
}

// Four 8 x 8 matrices of 16-bit numbers. Lane i names row i % 8 of matrix i / 8.
template <class Atom>
SFI_DEVICE void load_matrices(const uint4* row, uint32_t (&to)[4]) {
  Atom::copy(*reinterpret_cast<const cute::uint128_t*>(row), to[0], to[1], to[2], to[3]);
}

// c += a b, for a of 16 x 16 and b of 16 x 8.
template <class Atom>
SFI_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  Atom::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3]);
}

}  // namespace sfi::cuda::hw
