// A linear layer for a few rows. The weights stream from memory once, in their stored type, and a
// register tile multiplies each of them with a quad of rows.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/dot.h"

namespace sfi::cpu {
namespace {

// Reads `count` numbers, at most a step, as a whole step that ends in zeros.
template <class Format>
SFI_INLINE typename Dot<Format>::Operand read_at_most(const char* from, int64_t count) {
  if (count >= kStep) return Dot<Format>::read(from, 0, Flag<false>{});
  char padded[kStepBytes<Format>] = {};
  __builtin_memcpy(padded, from, count * sizeof(typename Format::Scalar));
  return Dot<Format>::read(padded, 0, Flag<false>{});
}

template <class Format>
SFI_INLINE float read_one(const char* array, int64_t i) {
  using Scalar = typename Format::Scalar;
  Scalar copies[kStep];
  for (Scalar& copy : copies) copy = load<Scalar>(array + i * sizeof(Scalar));
  return Format::template read<false>(reinterpret_cast<const char*>(copies)).first[0];
}

// The rows of x are kept as [quad, step, row of the quad], in the form in which they meet the
// weights.
template <class Format>
void linear_operands_as(const Linear& p, float* operands) {
  const int64_t steps = (p.in_features + kStep - 1) / kStep;
  for (int row = 0; row < p.rows; ++row) {
    const int quad = row / kQuad, quad_rows = min(p.rows - quad * kQuad, kQuad);
    for (int64_t step = 0; step < steps; ++step) {
      const int64_t to = quad * kQuad * steps + step * quad_rows + row % kQuad;
      const int64_t channel = step * kStep, count = min<int64_t>(p.in_features - channel, kStep);
      const char* from = p.x + (row * p.in_features + channel) * sizeof(typename Format::Scalar);
      if (p.scale) {
        for (int i = 0; i < kStep; ++i)
          operands[to * kStep + i] = i < count ? read_one<Format>(from, i) : 0;
      } else {
        reinterpret_cast<typename Dot<Format>::Operand*>(operands)[to] =
            read_at_most<Format>(from, count);
      }
    }
  }
}

void linear_operands(const Linear& p, float* operands) {
  with_format(p.dtype, [&](auto format) { linear_operands_as<decltype(format)>(p, operands); });
}

constexpr int kStreams = 4;
constexpr int64_t kPrefetchBytes = 1024;

// Where a pass over the weights starts to prefetch some streams, and by how many bytes it moves on
// for each line that it reads.
template <int Streams>
struct Ahead {
  const char* const* streams;
  int64_t offset, pace;
};

// Gives the dot products of `Outputs` rows of weights with `Rows` rows of x, as [output, row].
template <class Weights, int Outputs, int Rows, int Streams>
SFI_INLINE void tile_products(const char* const* weights, const typename Dot<Weights>::Operand* x,
                              int64_t in_features, Ahead<Streams> ahead, float* out) {
  using Operand = typename Dot<Weights>::Operand;
  constexpr int kBytes = sizeof(typename Weights::Scalar);
  constexpr int kRun = kStepBytes<Weights> < kLine ? kLine / kBytes : kStep;  // channels
  constexpr int kSums = (Outputs * Rows + kLanes - 1) / kLanes * kLanes;
  Vec sums[kSums] = {};
  const auto step = [&](auto read) __attribute__((always_inline)) {
    Operand weight[Outputs];
    SFI_UNROLL
    for (int o = 0; o < Outputs; ++o) weight[o] = read(weights[o]);
    SFI_UNROLL
    for (unsigned part = 0; part < sizeof(Operand) / sizeof(Vec); ++part) {
      SFI_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto own = held(x[r].parts[part]);
        SFI_UNROLL
        for (int o = 0; o < Outputs; ++o)
          sums[o * Rows + r] = Dot<Weights>::add(sums[o * Rows + r], own, weight[o].parts[part]);
      }
    }
    x += Rows;
  };
  int64_t channel = 0;
  for (; channel + kRun <= in_features; channel += kRun) {
    SFI_UNROLL
    for (int line = 0; line < kRun * kBytes / kLine; ++line, ahead.offset += ahead.pace) {
      SFI_UNROLL
      for (int o = 0; o < Streams; ++o) prefetch(ahead.streams[o] + ahead.offset);
    }
    SFI_UNROLL
    for (int i = 0; i < kRun; i += kStep) {
      step([&](const char* row) __attribute__((always_inline)) {
        return Dot<Weights>::read(row + channel * kBytes, i, Flag<false>{});
      });
    }
  }
  for (; channel < in_features; channel += kStep) {
    step([&](const char* row) __attribute__((always_inline)) {
      return read_at_most<Weights>(row + channel * kBytes, in_features - channel);
    });
  }
  SFI_UNROLL
  for (int i = 0; i < kSums; i += kLanes) store(out + i, sum_each(sums + i));
}

// AVX2 has registers for eight sums, so it takes three or four rows in two passes.
constexpr int passes_for(int rows) {
  return kStreams * rows <= kLanes ? 1 : kStreams * kQuad / kLanes;
}

template <class Weights, int Rows>
[[gnu::noinline]] void quad_products(const char* const* weights, const void* operands,
                                     int64_t in_features, int64_t offset, int64_t pace,
                                     float* out) {
  constexpr int kPasses = passes_for(Rows), kOutputs = kStreams / kPasses;
  const auto* x = static_cast<const typename Dot<Weights>::Operand*>(operands);
  const int64_t row_bytes = in_features * sizeof(typename Weights::Scalar);
  for (int o = 0; o < kStreams; o += kOutputs) {
    const auto pass = [&](auto ahead) __attribute__((always_inline)) {
      tile_products<Weights, kOutputs, Rows>(weights + o, x, in_features, ahead, out + o * Rows);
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
template <class Format, class Weights>
void linear_as(const Linear& p, const float* operands, int64_t begin, int64_t end) {
  constexpr decltype(&quad_products<Weights, 1>) kBySize[] = {
      quad_products<Weights, 1>, quad_products<Weights, 2>, quad_products<Weights, 3>,
      quad_products<Weights, 4>};
  const auto* x = reinterpret_cast<const typename Dot<Weights>::Operand*>(operands);
  auto* out = reinterpret_cast<typename Format::Scalar*>(p.out);
  const int64_t row_bytes = p.in_features * sizeof(typename Weights::Scalar);
  const int64_t steps = (p.in_features + kStep - 1) / kStep;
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
      kBySize[rows - 1](weights, x + quad * kQuad * steps, p.in_features,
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

void linear(const Linear& p, const float* operands, int64_t begin, int64_t end) {
  with_format(p.dtype, [&](auto format) {
    using Format = decltype(format);
    (p.scale ? linear_as<Format, Int8> : linear_as<Format, Format>)(p, operands, begin, end);
  });
}

}  // namespace
}  // namespace sfi::cpu
