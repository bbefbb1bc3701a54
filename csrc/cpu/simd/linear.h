// A linear layer for a few rows. The weights stream from memory once, in their stored type, and a
// register tile multiplies each of them with a quad of rows.
//
// `Products` is the arithmetic, from float_products.h or integer_products.h. Its `tile` gives the
// dot products of `Outputs` rows of weights with `Rows` rows of x, as [output, row].
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/formats.h"

namespace sfi::cpu {
namespace {

template <class Format>
SFI_INLINE float read_one(const char* array, int64_t i) {
  using Scalar = typename Format::Scalar;
  Scalar copies[kStep];
  for (Scalar& copy : copies) copy = load<Scalar>(array + i * sizeof(Scalar));
  return Format::template read<false>(reinterpret_cast<const char*>(copies)).first[0];
}

// Calls body(row, i, place) for each of the `count` operands of each row of x. They are kept as
// [quad, i, row of the quad].
template <class Body>
SFI_INLINE void for_operands(int rows, int64_t count, Body body) {
  for (int row = 0; row < rows; ++row) {
    const int quad = row / kQuad, quad_rows = min(rows - quad * kQuad, kQuad);
    for (int64_t i = 0; i < count; ++i)
      body(row, i, quad * kQuad * count + i * quad_rows + row % kQuad);
  }
}

constexpr int kStreams = 4;
constexpr int64_t kPrefetchBytes = 1024;

// Where a pass over the weights starts to prefetch some streams, and by how many bytes it moves on
// for each line that it reads.
template <int Streams>
struct Ahead {
  const char* const* streams;
  int64_t offset, pace;

  SFI_INLINE void next_line() {
    SFI_UNROLL
    for (int o = 0; o < Streams; ++o) prefetch(streams[o] + offset);
    offset += pace;
  }
};

// AVX2 has registers for eight sums, so it takes three or four rows in two passes.
constexpr int passes_for(int rows) {
  return kStreams * rows <= kLanes ? 1 : kStreams * kQuad / kLanes;
}

template <class Products, int Rows>
[[gnu::noinline]] void quad_products(const char* const* weights, const void* operands,
                                     int64_t in_features, int64_t offset, int64_t pace,
                                     float* out) {
  constexpr int kPasses = passes_for(Rows), kOutputs = kStreams / kPasses;
  const auto* x = static_cast<const typename Products::Operand*>(operands);
  const int64_t row_bytes = in_features * Products::kBytes;
  for (int o = 0; o < kStreams; o += kOutputs) {
    const auto pass = [&](auto ahead) __attribute__((always_inline)) {
      Products::template tile<kOutputs, Rows>(weights + o, x, in_features, ahead, out + o * Rows);
    };
    // A single quad waits for memory, so no stream may pause. Several wait for arithmetic, and
    // prefetching all streams in each pass would slow them.
    if (kPasses > 1 && pace == kLine) {
      pass(Ahead<kStreams>{weights, offset + row_bytes * o / kStreams, kLine / kPasses});
    } else {
      pass(Ahead<kOutputs>{weights + o, offset, pace});
    }
  }
}

// A tile takes one output from each of `kStreams` stretches, so that each of its rows of weights
// continues a long stream: memory delivers more from several of those than from one.
template <class Format, class Products>
void linear_as(const Linear& p, const float* operands, int64_t begin, int64_t end) {
  constexpr decltype(&quad_products<Products, 1>) kBySize[] = {
      quad_products<Products, 1>, quad_products<Products, 2>, quad_products<Products, 3>,
      quad_products<Products, 4>};
  const auto* x = reinterpret_cast<const typename Products::Operand*>(operands);
  auto* out = reinterpret_cast<typename Format::Scalar*>(p.out);
  const int64_t row_bytes = p.in_features * Products::kBytes;
  const int64_t count = Products::operands_in(p.in_features);
  const int64_t stretch = (end - begin + kStreams - 1) / kStreams;
  const int quads = (p.rows + kQuad - 1) / kQuad;
  // With AVX2, one row is faster at half the distance.
  const int64_t least = kLanes < 16 && p.rows == 1 ? kPrefetchBytes / 2 : kPrefetchBytes;
  // Where a tile takes several passes, each prefetches its share of the next weights.
  const int64_t distance = quads > 1 || passes_for(p.rows) > 1 ? max(row_bytes, least) : least;
  for (int64_t i = 0; i < stretch; ++i) {
    int64_t outputs[kStreams];
    const char* weights[kStreams];
    for (int o = 0; o < kStreams; ++o) {
      outputs[o] = min(begin + o * stretch + i, end - 1);  // The last one may be computed again.
      weights[o] = p.weight + outputs[o] * row_bytes;
    }
    for (int quad = 0; quad < quads; ++quad) {
      const int rows = min(p.rows - quad * kQuad, kQuad);
      float sums[kStreams * kQuad + kLanes];
      kBySize[rows - 1](weights, x + quad * kQuad * count, p.in_features,
                        distance + row_bytes * quad / quads, kLine / quads, sums);
      for (int o = 0; o < kStreams; ++o) {
        const float scale = p.scale ? p.scale[outputs[o]] : 1;
        const float bias = p.bias ? read_one<Format>(p.bias, outputs[o]) : 0;
        for (int r = 0; r < rows; ++r) {
          out[(quad * kQuad + r) * p.out_features + outputs[o]] =
              Format::round(sums[o * rows + r] * scale + bias);
        }
      }
    }
  }
}

}  // namespace
}  // namespace sfi::cpu
