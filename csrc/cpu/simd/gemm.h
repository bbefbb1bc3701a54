// A linear layer for many rows, where arithmetic is the limit. Each strip of weights is widened
// into the L1 cache, and used for all rows from there.
//
// `Panels` is the arithmetic, from float_products.h or integer_products.h. A row of weights has
// `depth` words, `vectors_before` a word is its place in a panel, and `multiply` adds a panel's
// products with some strips to their sums.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/panel.h"

namespace sfi::cpu {
namespace {

constexpr int kDepthWords = 256;  // the most in a block of weights
// Strips are not a power of two apart, so that their rows fall into different sets of the cache.
constexpr int kWeightStride = kDepthWords + 16;

// The lines of the next block of weights, which the tiles of this one prefetch in turn.
struct NextWeights {
  const char* row;
  int64_t row_bytes, piece_bytes, offset;
  int rows, lines_per_call;

  SFI_INLINE void prefetch_some() {
    for (int i = 0; i < lines_per_call && rows > 0; ++i) {
      __builtin_prefetch(row + offset, 0, 2);
      if ((offset += kLine) >= piece_bytes) offset = 0, row += row_bytes, --rows;
    }
  }
};

constexpr int kWordsBetweenPrefetches = kLanes < 8 ? kLanes : 8;

template <class Format, class Panels>
void gemm_as(const Linear& p, const float* panels, int64_t begin, int64_t end, float* scratch) {
  static_assert(kGemmOutputs * (kWeightStride + kGemmRows) <= kGemmScratch);
  constexpr int64_t kWordBytes = Panels::kChannels * Panels::kBytes;  // as the weights are stored
  constexpr int64_t kPieceBytes = Panels::kDepth * kWordBytes;
  const int64_t row_bytes = p.in_features * Panels::kBytes, depth = Panels::depth(p.in_features);
  const int count = (p.rows + kPanelRows - 1) / kPanelRows;
  const Vec* x = reinterpret_cast<const Vec*>(panels);
  float* strips = scratch;
  Vec* sums = reinterpret_cast<Vec*>(scratch + kGemmOutputs * kWeightStride);
  const auto sums_of = [&](int panel) { return sums + panel * kGemmOutputs * kPanelVectors; };

  for (int64_t first = begin; first < end; first += kGemmOutputs) {
    const int outputs = static_cast<int>(min<int64_t>(end - first, kGemmOutputs));
    const char* weights = p.weight + first * row_bytes;
    for (int64_t word = 0; word < depth; word += Panels::kDepth) {
      const int words = static_cast<int>(min<int64_t>(depth - word, Panels::kDepth));
      const bool is_last = word + words == depth;
      const int64_t skipped = is_last ? 0 : (word + words) * kWordBytes;
      const int64_t later = is_last ? min<int64_t>(end - first - outputs, outputs) : outputs;
      const int calls = count * (words / kWordsBetweenPrefetches);
      NextWeights next{weights + is_last * outputs * row_bytes + skipped,
                       row_bytes,
                       min(row_bytes - skipped, kPieceBytes),
                       0,
                       static_cast<int>(later),
                       static_cast<int>((kTileColumns * kPieceBytes / kLine + calls - 1) / calls)};
      for (int panel = 0; panel < count; ++panel) {
        for (int column = 0; column < outputs; column += kTileColumns) {
          float* strip = strips + column * kWeightStride;
          for (int o = 0; panel == 0 && o < kTileColumns; ++o) {
            const char* row = weights + min(column + o, outputs - 1) * row_bytes;
            Panels::widen(row, word, words, p.in_features, strip + o * kWeightStride);
          }
          const Vec* own = x + panel * Panels::vectors_before(depth) + Panels::vectors_before(word);
          Vec* to = sums_of(panel) + column * kPanelVectors;
          const int rows = p.rows - panel * kPanelRows;
          // One vector of rows needs two strips to keep the multipliers busy.
          if (panel > 0 && rows <= kLanes && column + kTileColumns < outputs) {
            Panels::template multiply<1, 2>(own, strip, words, word == 0, next, to);
            column += kTileColumns;
            continue;
          }
          with_vectors(rows, [&](auto vectors) {
            Panels::template multiply<vectors.value, 1>(own, strip, words, word == 0, next, to);
          });
        }
      }
    }

    constexpr int64_t kOutBytes = sizeof(typename Format::Scalar);
    Vec scales[kGemmOutputs / kLanes], biases[kGemmOutputs / kLanes];
    for (int column = 0; column < outputs; column += kLanes) {
      const auto read = [&](auto format, const void* array) {
        return read_words<Singles, decltype(format)>(static_cast<const char*>(array),
                                                     first + column, first + outputs);
      };
      scales[column / kLanes] = p.scale ? read(Float32{}, p.scale) : splat(1);
      biases[column / kLanes] = p.bias ? read(Format{}, p.bias) : Vec{};
    }
    for (int panel = 0; panel < count; ++panel) {
      const int64_t first_row = panel * kPanelRows;
      unpack_panel(min(p.rows - panel * kPanelRows, kPanelRows), outputs, sums_of(panel),
                   [&](int row, int column, Vec sum) {
                     write_at_most<Format>(
                         p.out + ((first_row + row) * p.out_features + first + column) * kOutBytes,
                         sum * scales[column / kLanes] + biases[column / kLanes], outputs - column);
                   });
    }
  }
}

}  // namespace
}  // namespace sfi::cpu
