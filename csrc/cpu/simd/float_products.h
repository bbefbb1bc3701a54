// Linear layers that multiply in floating point, with weights like x or in int8.
#pragma once

#include "cpu/simd/dot.h"
#include "cpu/simd/gemm.h"
#include "cpu/simd/linear.h"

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

// A register tile multiplies each weight with a quad of rows. x is kept as [quad, step, row of the
// quad].
template <class Weights>
struct FloatProducts {
  using Operand =
      typename Dot<Weights>::Operand;  // a step of x, in the form that meets the weights
  static constexpr int kBytes = sizeof(typename Weights::Scalar);
  static int64_t operands_in(int64_t channels) { return (channels + kStep - 1) / kStep; }

  template <int Outputs, int Rows, int Streams>
  SFI_INLINE static void tile(const char* const* weights, const Operand* x, int64_t in_features,
                              Ahead<Streams> ahead, float* out) {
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
      for (int line = 0; line < kRun * kBytes / kLine; ++line) ahead.next_line();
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

  template <int Rows>
  [[gnu::noinline]] static void multiply_quad(const char* const* weights, const Operand* x,
                                              int64_t in_features, int64_t offset, int64_t pace,
                                              float* out) {
    constexpr int kPasses = passes_for(Rows), kOutputs = kStreams / kPasses;
    const int64_t row_bytes = in_features * kBytes;
    float sums[kStreams * kQuad + kLanes];  // as [stream, row]
    for (int o = 0; o < kStreams; o += kOutputs) {
      const auto pass = [&](auto ahead) __attribute__((always_inline)) {
        tile<kOutputs, Rows>(weights + o, x, in_features, ahead, sums + o * Rows);
      };
      // A single quad waits for memory, so no stream may pause. Several wait for arithmetic, and
      // prefetching all streams in each pass would slow them.
      if (kPasses > 1 && pace == kLine) {
        pass(Ahead<kStreams>{weights, offset + row_bytes * o / kStreams, kLine / kPasses});
      } else {
        pass(Ahead<kOutputs>{weights + o, offset, pace});
      }
    }
    for (int i = 0; i < kStreams * Rows; ++i) out[i % Rows * kStreams + i / Rows] = sums[i];
  }

  SFI_INLINE static void multiply(const char* const* weights, const Operand* x, int rows,
                                  int64_t in_features, float* out) {
    static constexpr decltype(&multiply_quad<1>) kBySize[] = {multiply_quad<1>, multiply_quad<2>,
                                                              multiply_quad<3>, multiply_quad<4>};
    const int quads = (rows + kQuad - 1) / kQuad;
    const int64_t row_bytes = in_features * kBytes, least = prefetch_bytes(rows);
    // Where the weights take several passes, each prefetches its share of the next ones.
    const int64_t distance = quads > 1 || passes_for(rows) > 1 ? max(row_bytes, least) : least;
    for (int quad = 0; quad < quads; ++quad) {
      kBySize[min(rows - quad * kQuad, kQuad) - 1](
          weights, x + quad * kQuad * operands_in(in_features), in_features,
          distance + row_bytes * quad / quads, kLine / quads, out + quad * kQuad * kStreams);
    }
  }
};

template <class Format, class Weights>
struct FloatPanels {
  using Words = WordsFor<Format>;
  static constexpr int kDepth = kDepthWords;
  static constexpr int kChannels = Words::kChannels, kBytes = sizeof(typename Weights::Scalar);
  static int64_t depth(int64_t channels) {
    return (words_in<Words>(channels) + kLanes - 1) / kLanes * kLanes;
  }
  static int64_t vectors_before(int64_t word) { return word * kPanelVectors; }

  SFI_INLINE static void widen(const char* row, int64_t first, int words, int64_t channels,
                               float* to) {
    for (int i = 0; i < words; i += kLanes)
      store(to + i, read_words<Words, Weights>(row, first + i, channels));
  }

  template <int Vectors, int Strips>
  [[gnu::noinline]] static void multiply(const Vec* panel, const float* weights, int words,
                                         bool is_first, NextWeights& next, Vec* sums) {
    PanelTile<Vectors, Strips * kTileColumns> tile;
    NextWeights own = next;
    for (int word = 0; word < words; word += kWordsBetweenPrefetches) {
      for (int strip = 0; strip < Strips; ++strip) own.prefetch_some();
      _Pragma("GCC unroll 2") for (int i = word; i < word + kWordsBetweenPrefetches; ++i) {
        tile.template add<Words>(panel + i * kPanelVectors, weights + i, kWeightStride);
      }
    }
    next = own;
    tile.for_each(sums, [&](Vec& sum, int, Vec more) { sum = is_first ? more : sum + more; });
  }
};

// Calls body(the format of x, that of the weights).
template <class Body>
SFI_INLINE void with_formats(const Linear& p, Body body) {
  with_format(p.dtype, [&](auto format) {
    p.weights == WeightFormat::kLikeInput ? body(format, format) : body(format, Int8{});
  });
}

void float_operands(const Linear& p, float* operands) {
  with_formats(p, [&](auto format, auto weights) {
    using Format = decltype(format);
    using Products = FloatProducts<decltype(weights)>;
    const int64_t steps = Products::operands_in(p.in_features);
    for (int row = 0; row < p.rows; ++row) {
      const int first = row / kQuad * kQuad, quad_rows = min(p.rows - first, kQuad);
      for (int64_t step = 0; step < steps; ++step) {
        const int64_t to = first * steps + step * quad_rows + row % kQuad;
        const int64_t channel = step * kStep, count = min<int64_t>(p.in_features - channel, kStep);
        const char* from = p.x + (row * p.in_features + channel) * sizeof(typename Format::Scalar);
        if constexpr (std::is_same_v<decltype(weights), Int8>) {
          for (int i = 0; i < kStep; ++i)
            operands[to * kStep + i] = i < count ? read_one<Format>(from, i) : 0;
        } else {
          reinterpret_cast<typename Products::Operand*>(operands)[to] =
              read_at_most<Format>(from, count);
        }
      }
    }
  });
}

void float_linear(const Linear& p, const float* operands, int64_t begin, int64_t end) {
  with_formats(p, [&](auto format, auto weights) {
    linear_as<decltype(format), FloatProducts<decltype(weights)>>(p, operands, begin, end);
  });
}

void float_pack(const Linear& p, int32_t begin, int32_t end, float* panels) {
  with_format(p.dtype, [&](auto format) {
    using Format = decltype(format);
    using Panels = FloatPanels<Format, Format>;
    const int64_t row_bytes = p.in_features * sizeof(typename Format::Scalar);
    const int64_t size = Panels::vectors_before(Panels::depth(p.in_features));
    for (int32_t first = begin; first < end; first += kPanelRows) {
      pack_panel<WordsFor<Format>, Format>(
          min(end - first, kPanelRows), p.in_features,
          [&](int i) { return p.x + (first + i) * row_bytes; },
          reinterpret_cast<Vec*>(panels) + first / kPanelRows * size);
    }
  });
}

void float_gemm(const Linear& p, const float* panels, int64_t begin, int64_t end, float* scratch) {
  with_formats(p, [&](auto format, auto weights) {
    using Format = decltype(format);
    gemm_as<Format, FloatPanels<Format, decltype(weights)>>(p, panels, begin, end, scratch);
  });
}

}  // namespace
}  // namespace sfi::cpu
