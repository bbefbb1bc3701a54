// Flash attention for a block of a prompt's queries. Queries lie along the lanes, so the softmax
// needs no horizontal step. Each tile of K and V is widened once for all panels of the block.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/math.h"
#include "cpu/simd/panel.h"

namespace sfi::cpu {
namespace {

// Logits are kept in units of ln 2.
constexpr float kLog2E = 1.44269504f;

// 2^x for x up to 0. Weights that are rounded to bf16 make do with an error of 1e-4.
template <class Words>
SFI_INLINE Vec exp2(Vec x) {
  constexpr float kRound = (3 << 22) + 127;  // adding it leaves the biased exponent in the low bits
  const Vec shifted = x + kRound, r = x - (shifted - kRound);
  Vec p;
  if constexpr (Words::kChannels == 2) {
    p = ((r * 5.5008931e-2f + 2.4221096e-1f) * r + 6.9328293e-1f) * r + 1.f;
  } else {
    p = (r * 1.5353362e-4f + 1.3398874e-3f) * r + 9.6184374e-3f;
    p = (((p * r + 5.5503325e-2f) * r + 2.4022648e-1f) * r + 6.9314720e-1f) * r + 1.f;
  }
  return x < -100.f ? Vec{} : p * (Vec)((Bits)shifted << 23);
}

// The running softmax of a panel of queries. Its packed queries and its sums of values follow.
struct PanelState {
  Vec max[kPanelVectors], sum[kPanelVectors];
  Ints seen[kPanelVectors];  // of the new tokens
  int32_t rows, least_seen, most_seen;
};

template <class Format>
class BlockAttention {
  using Words = WordsFor<Format>;
  static constexpr int kTokens = kPrefillTokens, kBytes = sizeof(typename Format::Scalar);

 public:
  BlockAttention(const PrefillBlock& block, float* scratch)
      : b_(block),
        words_(whole_vectors(words_in<Words>(block.head_dim))),
        v_dim_(whole_vectors(block.v_dim)),
        panels_((block.end - block.begin + kPanelRows - 1) / kPanelRows),
        logits_(reinterpret_cast<Vec*>(scratch)),
        keys_(scratch + kTokens * kPanelRows),
        values_(keys_ + kTokens * words_),
        states_(reinterpret_cast<char*>(values_ + kTokens * v_dim_)) {}

  void run() {
    for (int panel = 0; panel < panels_; ++panel) begin(panel);
    for (int32_t first = 0; first < b_.cached; first += kTokens) {
      const int count = min(b_.cached - first, kTokens);
      b_.old_scales.base ? read_tile<Float8>(true, first, count)
                         : read_tile<Format>(true, first, count);
      for (int panel = 0; panel < panels_; ++panel) {
        prefetch_share(true, first + kTokens, b_.cached, panel);
        attend(panel, count, count < kTokens, [&](int) { return Ints{} + count; });
      }
    }
    int32_t end = 0;
    for (int panel = 0; panel < panels_; ++panel) end = max(end, state(panel).most_seen);
    for (int32_t first = 0; first < end; first += kTokens) {
      read_tile<Format>(false, first, min(end - first, kTokens));
      for (int panel = 0; panel < panels_; ++panel) {
        prefetch_share(false, first + kTokens, end, panel);
        const PanelState& s = state(panel);
        if (s.most_seen > first) {
          attend(panel, min(s.most_seen - first, kTokens), s.least_seen < first + kTokens,
                 [&](int v) { return s.seen[v] - first; });
        }
      }
    }
    for (int panel = 0; panel < panels_; ++panel) finish(panel);
  }

 private:
  static int whole_vectors(int64_t n) {
    return static_cast<int>((n + kLanes - 1) / kLanes * kLanes);
  }

  PanelState& state(int panel) const {
    const size_t bytes = sizeof(PanelState) + (words_ + v_dim_) * kPanelVectors * sizeof(Vec);
    return *reinterpret_cast<PanelState*>(states_ + panel * bytes);
  }
  static Vec* queries_of(PanelState& s) { return reinterpret_cast<Vec*>(&s + 1); }
  Vec* sums_of(PanelState& s) const { return queries_of(s) + words_ * kPanelVectors; }

  void begin(int panel) {
    PanelState& s = state(panel);
    const int32_t first = b_.begin + panel * kPanelRows;
    s.rows = min(b_.end - first, kPanelRows), s.least_seen = INT32_MAX, s.most_seen = 0;
    for (int i = 0; i < kPanelRows; ++i) {
      const int32_t query = first + min(i, s.rows - 1), seen = b_.seen[query / b_.group];
      // A sink is a token whose value is zero. Without one, the first real logit drowns this.
      const float sink = b_.sink_logits ? b_.sink_logits[query % b_.group] * kLog2E : kLowest;
      s.max[i / kLanes][i % kLanes] = max(kLowest, sink), s.sum[i / kLanes][i % kLanes] = 1;
      s.seen[i / kLanes][i % kLanes] = seen;
      s.least_seen = min(s.least_seen, seen), s.most_seen = max(s.most_seen, seen);
    }
    const auto query = [&](int i) {
      return b_.q + (first + i) / b_.group * b_.q_token_stride +
             (first + i) % b_.group * b_.q_head_stride;
    };
    pack_panel<Words, Format>(s.rows, b_.head_dim, query, queries_of(s));
    __builtin_memset(sums_of(s), 0, v_dim_ * kPanelVectors * sizeof(Vec));
  }

  SFI_INLINE const char* token(const Rows& rows, bool is_old, int32_t position) const {
    if (!is_old) return rows.base + position * rows.token_stride;
    return rows.base + b_.pages[position / b_.page_size] * rows.page_stride +
           position % b_.page_size * rows.token_stride;
  }

  // Each panel prefetches its share of the next tile.
  void prefetch_share(bool is_old, int32_t first, int32_t end, int panel) const {
    const int bytes = is_old && b_.old_scales.base ? 1 : kBytes;
    end = min(end, first + kTokens * (panel + 1) / panels_);
    for (int32_t position = first + kTokens * panel / panels_; position < end; ++position) {
      const char* k = token(is_old ? b_.old_k : b_.k, is_old, position);
      const char* v = token(is_old ? b_.old_v : b_.v, is_old, position);
      for (int i = 0; i < b_.head_dim * bytes; i += kLine) __builtin_prefetch(k + i, 0, 2);
      for (int i = 0; i < b_.v_dim * bytes; i += kLine) __builtin_prefetch(v + i, 0, 2);
    }
  }

  // Keys become [token, word]. Values become [word of tokens, channel]. Zeros fill the last strip.
  template <class Stored>
  void read_tile(bool is_old, int32_t first, int count) {
    const int padded = (count + kTileColumns - 1) / kTileColumns * kTileColumns;
    for (int t = 0; t < padded; t += Words::kChannels) {
      const char* values[Words::kChannels] = {};
      float value_scales[Words::kChannels] = {};
      for (int i = 0; i < Words::kChannels; ++i) {
        float* to = keys_ + (t + i) * words_;
        if (t + i >= count) {
          __builtin_memset(to, 0, words_ * sizeof(float));
          continue;
        }
        const int32_t position = first + t + i;
        const char* key = token(is_old ? b_.old_k : b_.k, is_old, position);
        values[i] = token(is_old ? b_.old_v : b_.v, is_old, position);
        const char* scales = kIsScaled<Stored> ? token(b_.old_scales, true, position) : nullptr;
        if constexpr (kIsScaled<Stored>)
          value_scales[i] = load<float>(scales + (b_.is_mla ? 0 : sizeof(float)));
        for (int word = 0; word < words_; word += kLanes) {
          const Vec own = read_words<Words, Stored>(key, word, b_.head_dim);
          store(to + word, kIsScaled<Stored> ? Words::scaled(own, load<float>(scales)) : own);
        }
      }
      for (int channel = 0; channel < v_dim_; channel += kLanes) {
        const auto value = [&](int i) {
          if (!values[i]) return Vec{};
          const Vec own = read_words<Singles, Stored>(values[i], channel, b_.v_dim);
          return kIsScaled<Stored> ? own * value_scales[i] : own;
        };
        store(values_ + t / Words::kChannels * v_dim_ + channel, Words::zipped(value));
      }
    }
  }

  // `limit(v)` gives, for each query of a vector, how many of the tile's tokens it sees.
  template <class Limit>
  SFI_INLINE void attend(int panel, int count, bool is_masked, Limit limit) {
    PanelState& s = state(panel);
    const Ints limits[kPanelVectors] = {limit(0), limit(1), limit(2)};
    const int tokens = (count + kTileColumns - 1) / kTileColumns * kTileColumns;
    with_vectors(s.rows, [&](auto vectors) {
      Vec highest[kPanelVectors], kept[kPanelVectors];
      if (words_ > 2 * kPiece) {
        find_wide_logits<vectors.value>(s, tokens, highest);
      } else {
        find_logits<vectors.value>(s, tokens, highest);
      }
      if (is_masked || b_.softcap) adjust_logits(vectors.value, tokens, limits, highest);
      find_weights<vectors.value>(s, tokens, highest, kept);
      add_values<vectors.value>(s, tokens, kept);
    });
  }

  // A sum's rounding error grows with its length, so a wide head, as MLA's, is summed in pieces.
  // Within `find_logits`, that would push the tile out of the registers.
  static constexpr int64_t kPiece = 64;  // words
  template <int Vectors>
  [[gnu::noinline]] void find_wide_logits(PanelState& s, int tokens, Vec* highest) const {
    const Vec* q = queries_of(s);
    const int64_t stride = words_, words = words_in<Words>(b_.head_dim);
    const float factor = b_.scale * kLog2E;
    Vec* logits = logits_;
    const float* keys = keys_;
    __builtin_memset(logits, 0, tokens * kPanelVectors * sizeof(Vec));
    for (int64_t first = 0; first < words; first += kPiece) {
      const int64_t end = min(first + kPiece, words);
      for (int t = 0; t < tokens; t += kTileColumns) {
        PanelTile<Vectors> tile;
        int64_t word = first;
        do {
          tile.template add<Words>(q + word * kPanelVectors, keys + t * stride + word, stride);
        } while (++word < end);
        tile.for_each(logits + t * kPanelVectors,
                      [&](Vec& logit, int, Vec product) { logit += product * factor; });
      }
    }
    for (int v = 0; v < Vectors; ++v) {
      Vec own = splat(kLowest);
      for (int t = 0; t < tokens; ++t) own = max(logits[t * kPanelVectors + v], own);
      highest[v] = own;
    }
  }

  template <int Vectors>
  [[gnu::noinline]] void find_logits(PanelState& s, int tokens, Vec* highest) const {
    const Vec* q = queries_of(s);
    const int64_t stride = words_, words = words_in<Words>(b_.head_dim);
    const float factor = b_.scale * kLog2E;
    Vec* logits = logits_;
    const float* keys = keys_;
    for (int v = 0; v < Vectors; ++v) highest[v] = splat(kLowest);
    for (int t = 0; t < tokens; t += kTileColumns) {
      PanelTile<Vectors> tile;
      int64_t word = 0;
      do {
        tile.template add<Words>(q + word * kPanelVectors, keys + t * stride + word, stride);
      } while (++word < words);
      Vec own[Vectors];
      for (int v = 0; v < Vectors; ++v) own[v] = highest[v];
      tile.for_each(logits + t * kPanelVectors, [&](Vec& logit, int v, Vec product) {
        const Vec scaled = product * factor;
        logit = scaled, own[v] = max(scaled, own[v]);
      });
      for (int v = 0; v < Vectors; ++v) highest[v] = own[v];
    }
  }

  void adjust_logits(int vectors, int tokens, const Ints* limits, Vec* highest) const {
    const float cap = b_.softcap * kLog2E;
    for (int v = 0; v < vectors; ++v) {
      Vec most = splat(kLowest);
      for (int t = 0; t < tokens; ++t) {
        Vec& logit = logits_[t * kPanelVectors + v];
        logit = t < limits[v] ? (cap ? cap * tanh(logit * (1 / cap)) : logit) : splat(-kInf);
        most = max(logit, most);
      }
      highest[v] = most;
    }
  }

  // Turns the logits into words of weights, in place. `kept` is what remains of the earlier sums.
  template <int Vectors>
  [[gnu::noinline]] void find_weights(PanelState& s, int tokens, const Vec* highest,
                                      Vec* kept) const {
    Vec* logits = logits_;
    Vec most[Vectors], sums[Vectors] = {};
    for (int v = 0; v < Vectors; ++v) most[v] = max(highest[v], s.max[v]);
    const Vec ones = Words::zipped([](int) { return splat(1); });
    for (int t = 0; t < tokens; t += Words::kChannels) {
      SFI_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Vec word = Words::zipped([&](int i) __attribute__((always_inline)) {
          return exp2<Words>(logits[(t + i) * kPanelVectors + v] - most[v]);
        });
        logits[t / Words::kChannels * kPanelVectors + v] = word;
        sums[v] = Words::add(sums[v], word, ones);
      }
    }
    for (int v = 0; v < Vectors; ++v) {
      kept[v] = exp2<Singles>(s.max[v] - most[v]);
      s.max[v] = most[v], s.sum[v] = s.sum[v] * kept[v] + sums[v];
    }
  }

  template <int Vectors>
  [[gnu::noinline]] void add_values(PanelState& s, int tokens, const Vec* kept) const {
    const int64_t stride = v_dim_, words = tokens / Words::kChannels, channels = b_.v_dim;
    const Vec* weights = logits_;
    const float* values = values_;
    Vec* sums = sums_of(s);
    for (int channel = 0; channel < channels; channel += kTileColumns) {
      PanelTile<Vectors> tile;
      int64_t word = 0;
      do {
        tile.template add<Words>(weights + word * kPanelVectors, values + word * stride + channel,
                                 1);
      } while (++word < words);
      tile.for_each(sums + channel * kPanelVectors,
                    [&](Vec& sum, int v, Vec more) { sum = sum * kept[v] + more; });
    }
  }

  void finish(int panel) const {
    PanelState& s = state(panel);
    const int32_t first = b_.begin + panel * kPanelRows;
    unpack_panel(s.rows, b_.v_dim, sums_of(s), [&](int i, int channel, Vec sum) {
      char* out = b_.out + (first + i) / b_.group * b_.out_token_stride +
                  (first + i) % b_.group * b_.out_head_stride;
      write_at_most<Format>(out + channel * kBytes, sum * (1 / s.sum[i / kLanes][i % kLanes]),
                            b_.v_dim - channel);
    });
  }

  const PrefillBlock& b_;
  const int words_, v_dim_, panels_;
  Vec* const logits_;
  float *const keys_, *const values_;
  char* const states_;
};

void prefill(const PrefillBlock& block, float* scratch) {
  static_assert(sizeof(PanelState) <= kPrefillStateFloats * kPanelRows * sizeof(float));
  with_format(block.dtype,
              [&](auto format) { BlockAttention<decltype(format)>(block, scratch).run(); });
}

}  // namespace
}  // namespace sfi::cpu
