// The attention loop. For each tile of tokens and each quad of queries: logits, online softmax,
// weighted values. Each row that is loaded serves the whole quad from registers, and both products
// prefetch the next tiles as they go, so that memory never idles during the arithmetic.
#pragma once

#include "cpu/simd/dot.h"
#include "cpu/simd/math.h"
#include "cpu/simd/rows.h"
#include "cpu/simd/tile.h"

namespace sfi::cpu {
namespace {

// A tile's logits are laid out [token, query of the quad]: a vector holds this many tokens.
constexpr int kTokensPerVec = kLanes / kQuad;
constexpr int kValueRun = 2;  // tokens; on AVX2, two 16-bit steps make a line
constexpr int kTileVecs = kTile / kTokensPerVec;

// The scale of each lane's token, from [token, key or value].
template <int OfValue>
struct ScaleLanes {
  static constexpr int source(int i) { return i / kQuad * 2 + OfValue; }
  SFI_INLINE static Vec of(const char* pairs, int vec) {
#if defined(__AVX512F__)
    const Vec both = _mm512_castps256_ps512(load<__m256>(pairs + vec * 32));
#elif defined(__AVX2__)
    const Vec both = _mm256_castps128_ps256(load<__m128>(pairs + vec * 16));
#else
    const auto both = (Vec)load_bits<true>(pairs + vec * kTokensPerVec * 8);
#endif
    return shuffle<ScaleLanes>(both, both, Lanes{});
  }
};

// Queries are kept as [step, query of the quad], in the form in which they meet the keys.
template <class Format, int Queries>
SFI_INLINE void tile_logits(const typename Dot<Format>::Operand* q, TileRows keys,
                            Prefetcher& prefetcher, int vecs, int head_dim, Vec* logits) {
  Prefetcher ahead = prefetcher;  // a copy stays in registers
  for (int i = 0; i < vecs; ++i) {
    const char* row[kTokensPerVec];
    SFI_UNROLL
    for (int t = 0; t < kTokensPerVec; ++t) row[t] = keys[i * kTokensPerVec + t];
    Vec sums[kLanes] = {};
    const auto* query = q;
    for_steps(head_dim, [&](int channel, auto half) __attribute__((always_inline)) {
      ahead.advance<kTokensPerVec * kStepBytes<Format>>();
      typename Dot<Format>::Operand key[kTokensPerVec];
      SFI_UNROLL
      for (int t = 0; t < kTokensPerVec; ++t) key[t] = Dot<Format>::read(row[t], channel, half);
      SFI_UNROLL
      for (unsigned part = 0; part < sizeof *query / sizeof(Vec); ++part) {
        SFI_UNROLL
        for (int r = 0; r < Queries; ++r) {
          const auto own = held(query[r].parts[part]);
          SFI_UNROLL
          for (int t = 0; t < kTokensPerVec; ++t) {
            sums[t * kQuad + r] = Dot<Format>::add(sums[t * kQuad + r], own, key[t].parts[part]);
          }
        }
      }
      query += kQuad;
    });
    logits[i] = sum_each(sums);
  }
  prefetcher = ahead;
}

// Turns logits into weights, and returns the factor by which the older sums shrink.
SFI_INLINE Vec tile_softmax(Vec* logits, int vecs, QuadState& state) {
  const Vec old_max = load(state.max);
  Vec top = old_max, sum{};
  for (int i = 0; i < vecs; ++i) top = max(logits[i], top);
  top = lane_max<kQuad>(top);
  for (int i = 0; i < vecs; ++i) sum += logits[i] = exp(logits[i] - top);
  const Vec shrink = exp(old_max - top);
  store(state.max, top);
  store(state.sum, load(state.sum) * shrink + sum);
  return shrink;
}

template <class Format, int Queries>
SFI_INLINE void tile_values(const float* weights, const float* shrink, TileRows values,
                            Prefetcher& prefetcher, int count, const DecodeShape& shape,
                            float* out) {
  const int64_t padded_dim = shape.padded_dim;
  Prefetcher ahead = prefetcher;
  for_steps(shape.v_dim, [&](int channel, auto half) __attribute__((always_inline)) {
    Step sums[Queries] = {};
    for (int first = 0; first < count; first += kValueRun) {
      ahead.advance<kValueRun * kStepBytes<Format>>();
      SFI_UNROLL
      for (int i = 0; i < kValueRun; ++i) {
        const Step value = read_step<Format>(values[first + i], channel, half);
        SFI_UNROLL
        for (int r = 0; r < Queries; ++r) {
          const Vec weight = splat(weights[(first + i) * kQuad + r]);
          sums[r].first += weight * value.first;
          sums[r].second += weight * value.second;
        }
      }
    }
    SFI_UNROLL
    for (int r = 0; r < Queries; ++r) {
      float* to = out + r * padded_dim + channel;
      store(to, load(to) * shrink[r] + sums[r].first);
      store(to + kLanes, load(to + kLanes) * shrink[r] + sums[r].second);
    }
  });
  prefetcher = ahead;
}

// Hides the repeats at the end of a short tile, and from each query the tokens after its own.
SFI_INLINE void tile_mask(const DecodeShape& shape, const Chunk& chunk, const Tile& tile, int quad,
                          float* logits) {
  for (int i = tile.count * kQuad; i < kTile * kQuad; ++i) logits[i] = -kInf;
  if (!chunk.tokens.pages) return;
  const int32_t first_query = chunk.seq_len - shape.q_len;
  for (int t = tile.count - 1; t >= 0 && tile.position[t] > first_query; --t) {
    for (int r = 0; r < kQuad; ++r) {
      const int32_t query = first_query + (quad * kQuad + r) % shape.q_len;
      if (tile.position[t] > query) logits[t * kQuad + r] = -kInf;
    }
  }
}

template <int Queries>
SFI_INLINE void tile_correct(const DecodeShape& shape, const Chunk& chunk, const Tile& tile,
                             int head, int quad, float* logits) {
  const int32_t first = chunk.seq_len - chunk.corrected;
  for (int t = tile.count - 1; t >= 0 && tile.position[t] >= first; --t) {
    for (int r = 0; r < Queries; ++r) {
      const int64_t query = int64_t{head} * shape.group * shape.q_len + quad * kQuad + r;
      logits[t * kQuad + r] +=
          chunk.corrections[query * chunk.corrected + tile.position[t] - first];
    }
  }
}

template <class Format, int Queries>
[[gnu::noinline]] void attend_quad(const DecodeShape& shape, const Chunk& chunk, const Tile& tile,
                                   int head, int quad, const void* q, QuadState* state,
                                   const TileRows (&rows)[2], const char* scales,
                                   Prefetcher& next_keys, Prefetcher& next_values) {
  Vec logits[kTileVecs];
  const int vecs = (tile.count + kQuad - 1) / kQuad * (kQuad / kTokensPerVec);
  tile_logits<Format, Queries>(static_cast<const typename Dot<Format>::Operand*>(q), rows[0],
                               next_keys, vecs, shape.head_dim, logits);
  if constexpr (kIsScaled<Format>) {
    for (int i = 0; i < vecs; ++i) logits[i] *= ScaleLanes<0>::of(scales, i) * kLiftRest;
    if (chunk.corrected)
      tile_correct<Queries>(shape, chunk, tile, head, quad, reinterpret_cast<float*>(logits));
  }
  if (shape.softcap > 0) {
    const float inner = shape.scale / shape.softcap;
    for (int i = 0; i < vecs; ++i) logits[i] = tanh(logits[i] * inner) * shape.softcap;
  } else {
    for (int i = 0; i < vecs; ++i) logits[i] *= shape.scale;
  }
  tile_mask(shape, chunk, tile, quad, reinterpret_cast<float*>(logits));

  if (chunk.logits) {
    const int64_t query = int64_t{head} * shape.group * shape.q_len + quad * kQuad;
    float* to = chunk.logits + query * chunk.logits_stride + tile.position[0];
    for (int t = 0; t < tile.count; t += kLanes) {
      Vec by_query[kQuad];
      transpose_quads(logits + t / kTokensPerVec, by_query);
      SFI_UNROLL
      for (int r = 0; r < Queries; ++r) store(to + r * chunk.logits_stride + t, by_query[r]);
    }
  }

  // In memory, or the compiler would hold its four broadcasts in registers and spill the sums.
  float shrink[kLanes];
  store(shrink, tile_softmax(logits, vecs, *state));
  if constexpr (kIsScaled<Format>) {
    for (int i = 0; i < vecs; ++i) logits[i] *= ScaleLanes<1>::of(scales, i) * kLift;
  }
  asm("" : : "r"(shrink) : "memory");
  tile_values<Format, Queries>(reinterpret_cast<float*>(logits), shrink, rows[1], next_values,
                               tile.count, shape, reinterpret_cast<float*>(state + 1));
}

class WidenedTile {
 public:
  SFI_INLINE TileRows of(TileRows codes, int dim) {
    const int stride = (dim + kStep - 1) / kStep;
    for (int t = 0; t < kTile; ++t) {
      Bits* to = steps_ + t * stride;
      const char* from = codes[t];
      rows_[t] = reinterpret_cast<const char*>(to);
      for_steps(dim, [&](int channel, auto half) __attribute__((always_inline)) {
        *to++ = Float8::as_bfloat16<half.value>(from + channel);
      });
    }
    return {rows_, 0};
  }

 private:
  alignas(kLine) Bits steps_[kTile * SFI_MAX_MLA_DIM / kStep];
  const char* rows_[kTile];
};

// Writes every kQuad-th operand.
template <class Format>
void decode_query(const DecodeShape& shape, const char* row, typename Dot<Format>::Operand* to) {
  if constexpr (kIsScaled<Format>) {
    float x[SFI_MAX_MLA_DIM];
    widen(shape.dtype, row, shape.head_dim, kLift, x);
    for_steps(shape.head_dim, [&](int channel, auto half) {
      const auto [a, b] = read_step<Float32>(reinterpret_cast<const char*>(x), channel, half);
      to[channel / kStep * kQuad] = Dot<Format>::of_floats(
          shuffle<Unzip<kLanes, 0>>(a, b, Lanes{}), shuffle<Unzip<kLanes, 1>>(a, b, Lanes{}));
    });
  } else {
    for_steps(shape.head_dim, [&](int channel, auto half) {
      to[channel / kStep * kQuad] = Dot<Format>::read(row, channel, half);
    });
  }
}

template <class Format>
void attend_as(const DecodeShape& shape, const Chunk& chunk, float* scratch) {
  using Operand = typename Dot<Format>::Operand;
  const int queries = shape.group * shape.q_len;
  const auto quad_queries = [&](int head, int quad) {
    const int64_t number = int64_t{head} * shape.quads + quad;
    return reinterpret_cast<Operand*>(scratch + number * kQuad * shape.padded_head_dim);
  };

  // The sums stay in this thread's scratch until the end: another thread has the next chunk's.
  char* const sums = reinterpret_cast<char*>(quad_queries(chunk.heads, 0));
  const auto quad_state = [&](int head, int quad) {
    return reinterpret_cast<QuadState*>(sums + (head * shape.quads + quad) * shape.quad_bytes);
  };

  // Decode the queries and reset the sums.
  for (int head = 0; head < chunk.heads; ++head) {
    for (int r = 0; r < queries; ++r) {
      const char* row = chunk.q + r % shape.q_len * chunk.q_token_stride +
                        (head * shape.group + r / shape.q_len) * chunk.q_head_stride;
      decode_query<Format>(shape, row, quad_queries(head, r / kQuad) + r % kQuad);
    }
    __builtin_memset(quad_state(head, 0), 0, shape.quads * shape.quad_bytes);
    for (int quad = 0; quad < shape.quads; ++quad) {
      store(quad_state(head, quad)->max, splat(kLowest));
    }
  }

  constexpr decltype(&attend_quad<Format, 1>) kBySize[] = {
      attend_quad<Format, 1>, attend_quad<Format, 2>, attend_quad<Format, 3>,
      attend_quad<Format, 4>};
  constexpr int64_t kItem = kIsWidened<Format> ? 1 : sizeof(typename Format::Scalar);
  const int64_t key_bytes = (chunk.heads - 1) * chunk.k.head_stride + shape.head_dim * kItem;
  const int64_t value_bytes = (chunk.heads - 1) * chunk.v.head_stride + shape.v_dim * kItem;
  [[maybe_unused]] WidenedTile widened[2];
  // Three tiles are under way: one being read, one being prefetched, one being located.
  Tile tiles[3];
  const int count = (chunk.tokens.end - chunk.tokens.begin + kTile - 1) / kTile;
  const auto locate = [&](int i) {
    if (i >= count) return;
    const int32_t begin = chunk.tokens.begin + i * kTile;
    tiles[i % 3].fill(chunk, begin);
    if constexpr (kIsScaled<Format>) tiles[i % 3].fill_scales(chunk, begin);
  };
  locate(0), locate(1);
  Prefetcher keys(tiles[0].k, key_bytes), values(tiles[0].v, value_bytes);
  for (int64_t n = 0; n < kTile * key_bytes; n += 2 * kLine)
    keys.advance<2 * kLine>(), values.advance<2 * kLine>();
  // How often the loops prefetch each line: once for each quad of queries, and twice where they
  // read it in halves, or read a widened copy of twice its size.
  const int passes =
      shape.quads * (kIsWidened<Format> || (kIsScaled<Format> && kLanes == 8) ? 2 : 1);
  const bool may_alternate = chunk.heads == 1 && !chunk.is_mla && key_bytes == value_bytes;

  for (int i = 0; i < count; ++i) {
    locate(i + 2);
    const Tile &tile = tiles[i % 3], &next = tiles[min(i + 1, count - 1) % 3];
    // Memory delivers more from two streams than from one, so runs of K and V are fetched in turn.
    // Scattered rows come faster one tile after the other.
    const char* in_turn[2 * kTile];
    const bool alternates = may_alternate && next.is_run;
    for (int t = 0; alternates && t < kTile; ++t)
      in_turn[2 * t] = next.k[t], in_turn[2 * t + 1] = next.v[t];
    Prefetcher next_keys(alternates ? in_turn : next.k, key_bytes, passes * (chunk.is_mla ? 2 : 1));
    Prefetcher own(alternates ? in_turn + kTile : next.v, value_bytes, passes);
    Prefetcher& next_values = chunk.is_mla ? next_keys : own;

    for (int head = 0; head < chunk.heads; ++head) {
      TileRows rows[2] = {{tile.k, head * chunk.k.head_stride},
                          {tile.v, head * chunk.v.head_stride}};
      float gathered[2 * kTile];
      const char* scales = kIsScaled<Format> ? tile.scale_pairs(chunk, head, gathered) : nullptr;
      if constexpr (kIsWidened<Format>) {
        rows[0] = widened[0].of(rows[0], shape.head_dim);
        rows[1] = chunk.is_mla ? rows[0] : widened[1].of(rows[1], shape.v_dim);
      }
      for (int quad = 0; quad < shape.quads; ++quad) {
        kBySize[min(queries - quad * kQuad, kQuad) - 1](
            shape, chunk, tile, head, quad, quad_queries(head, quad), quad_state(head, quad), rows,
            scales, next_keys, next_values);
      }
    }
  }
  for (int head = 0; head < chunk.heads; ++head) {
    __builtin_memcpy(chunk.states + head * chunk.states_head_stride, quad_state(head, 0),
                     shape.quads * shape.quad_bytes);
  }
}

void attend(const DecodeShape& shape, const Chunk& chunk, float* scratch) {
  const auto run = [&](auto format) { attend_as<decltype(format)>(shape, chunk, scratch); };
  const auto run_fp8 = [&](auto format) {
    shape.dtype == SFI_BFLOAT16 ? run(Paired<decltype(format)>{}) : run(format);
  };
  if (shape.cache_dtype != SFI_FLOAT8_E4M3) return with_format(shape.dtype, run);
  shape.quads > 1 ? run_fp8(WidenedFloat8{}) : run_fp8(Float8{});
}

}  // namespace
}  // namespace sfi::cpu
