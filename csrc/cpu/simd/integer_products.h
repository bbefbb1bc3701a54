// Linear layers that round x to int8, and multiply it with int8 weights in integers.
//
// Real activations have outliers, so each group of 32 channels has a scale of its own. A group is
// the channels that share a lane in a block of eight vectors of bytes. Its products therefore add
// up in that lane, and become floats only once for each block.
#pragma once

#include "cpu/simd/gemm.h"
#include "cpu/simd/linear.h"

namespace sfi::cpu {
namespace {

constexpr int kVectorChannels = 4 * kLanes, kBlockVectors = 8;
constexpr int kBlockChannels = kBlockVectors * kVectorChannels;
static_assert(kOperandChannels % kBlockChannels == 0);

#if defined(SFI_VNNI)
// A word holds four bytes. The instruction wants one factor unsigned, so each weight is raised by
// 128, and a group's sum starts that much lower.
struct Integers {
  static constexpr int kParts = 1, kWeightOffset = 128;
  static constexpr float kWeightUnit = 1;
  SFI_INLINE static Ints weights(Bits bytes, int) { return (Ints)(bytes ^ 0x80808080u); }
  SFI_INLINE static Ints joined(const Bits (&codes)[4], int) {
    return (Ints)((codes[0] & 0xff) | (codes[1] & 0xff) << 8 | (codes[2] & 0xff) << 16 |
                  codes[3] << 24);
  }
  SFI_INLINE static Ints add(Ints sum, Ints x, Ints weights) {
#if SFI_LANES == 16
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
#else
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)x);
#endif
  }
};
#else
// A word holds two channels in 16 bits, so a vector of bytes has two parts: its even channels and
// its odd ones. `maddubs` would take bytes, but it saturates, and avoiding that costs its gain.
struct Integers {
  using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));
  static constexpr int kParts = 2, kWeightOffset = 0;
  // On x86 a product has 32 bits, so a weight may stay in the upper byte.
#if defined(__SSE2__)
  static constexpr int kShift = 0;
#else
  static constexpr int kShift = 8;
#endif
  static constexpr float kWeightUnit = 256 >> kShift;

  SFI_INLINE static Ints weights(Bits bytes, int part) {
    const auto pairs = (UnsignedShorts)bytes;
    return (Ints)((Shorts)(part ? pairs & 0xff00 : pairs << 8) >> kShift);
  }
  SFI_INLINE static Ints joined(const Bits (&codes)[4], int part) {
    return (Ints)((codes[part] & 0xffff) | codes[part + 2] << 16);
  }
  SFI_INLINE static Ints add(Ints sum, Ints x, Ints weights) {
#if SFI_LANES == 16
    const auto pairs = (Ints)_mm512_madd_epi16((__m512i)weights, (__m512i)x);
#elif SFI_LANES == 8
    const auto pairs = (Ints)_mm256_madd_epi16((__m256i)weights, (__m256i)x);
#elif defined(__SSE2__)
    const auto pairs = (Ints)_mm_madd_epi16((__m128i)weights, (__m128i)x);
#elif defined(__ARM_NEON)
    const auto pairs = (Ints)vpaddlq_s16(vmulq_s16((int16x8_t)weights, (int16x8_t)x));
#else
    const auto products = (Bits)((Shorts)weights * (Shorts)x);
    const Ints pairs = ((Ints)(products << 16) >> 16) + ((Ints)products >> 16);
#endif
    // Unless it is held, the compiler may reorder the additions, and spill the products.
    return held(sum + pairs);
  }
};
#endif

constexpr int kParts = Integers::kParts;

// A block of one row of x. Lane i of each vector belongs to group i.
struct Block {
  Ints start;
  Vec scale;
  Ints words[kBlockVectors * kParts];
};
static_assert(sizeof(Block) <= kBlockChannels * sizeof(float));

SFI_INLINE Vec as_floats(Ints integers) { return __builtin_convertvector(integers, Vec); }

template <class Format>
void round_block(const char* row, int64_t first, int64_t channels, Block& block) {
  Vec x[kBlockVectors][4], largest{}, invalid{};
  for (int v = 0; v < kBlockVectors; ++v) {
    Vec in_order[4] = {};
    for (int i = 0; i < 4; ++i) {
      const int64_t channel = first + v * kVectorChannels + i * kLanes;
      if (channel < channels) in_order[i] = read_words<Singles, Format>(row, channel, channels);
    }
    transpose_quads(in_order, x[v]);
    for (const Vec own : x[v]) largest = max(magnitude(own), largest), invalid += own * 0;
  }
  const Vec scale = max(largest / 127, splat(__FLT_MIN__));
  Bits total{};
  for (int v = 0; v < kBlockVectors; ++v) {
    Bits codes[4];
    for (int i = 0; i < 4; ++i) {
      const Vec shift = splat(0x1.8p23f);  // Its last bit is worth 1.
      total += codes[i] = (Bits)(x[v][i] / scale + shift) - (Bits)shift;
    }
    for (int part = 0; part < kParts; ++part)
      block.words[v * kParts + part] = Integers::joined(codes, part);
  }
  block.start = (Ints)(-total * Integers::kWeightOffset);
  block.scale = scale / Integers::kWeightUnit + invalid;  // NaN and infinity give NaN.
}

// Zeros stand in past a row's end.
SFI_INLINE Bits read_weights(const char* row, int64_t channel, int64_t channels) {
  if (__builtin_expect(channel + kVectorChannels <= channels, 1)) return load<Bits>(row + channel);
  Bits padded{};
  __builtin_memcpy(&padded, row + channel, channels - channel);
  return padded;
}

struct IntegerProducts {
  using Operand = Block;
  static constexpr int kBytes = 1;
  static int64_t operands_in(int64_t channels) {
    return (channels + kBlockChannels - 1) / kBlockChannels;
  }

  template <int Outputs, int Rows, int Streams>
  SFI_INLINE static void tile(const char* const* weights, const Block* x, int64_t in_features,
                              Ahead<Streams> ahead, float* out) {
    constexpr int kSums = (Outputs * Rows + kLanes - 1) / kLanes * kLanes;
    constexpr int kRun = kLine / kVectorChannels;  // vectors
    Vec totals[kSums] = {};
    for (int64_t first = 0; first < in_features; first += kBlockChannels, x += Rows) {
      Ints sums[Outputs * Rows];
      SFI_UNROLL
      for (int i = 0; i < Outputs * Rows; ++i)
        sums[i] = Integers::kWeightOffset ? x[i % Rows].start : Ints{};
      const auto step = [&](int v, auto read) __attribute__((always_inline)) {
        Bits bytes[Outputs];
        SFI_UNROLL
        for (int o = 0; o < Outputs; ++o) bytes[o] = read(weights[o], first + v * kVectorChannels);
        SFI_UNROLL
        for (int part = 0; part < kParts; ++part) {
          SFI_UNROLL
          for (int r = 0; r < Rows; ++r) {
            const Ints own = held(x[r].words[v * kParts + part]);
            SFI_UNROLL
            for (int o = 0; o < Outputs; ++o)
              sums[o * Rows + r] =
                  Integers::add(sums[o * Rows + r], own, Integers::weights(bytes[o], part));
          }
        }
      };
      const auto channels = static_cast<int>(min<int64_t>(in_features - first, kBlockChannels));
      int v = 0;
      _Pragma("GCC unroll 1") for (; (v + kRun) * kVectorChannels <= channels; v += kRun) {
        ahead.next_line();
        SFI_UNROLL
        for (int i = v; i < v + kRun; ++i)
          step(i, [](const char* row, int64_t at) { return load<Bits>(row + at); });
      }
      for (; v * kVectorChannels < channels; ++v)
        step(v, [&](const char* row, int64_t at) { return read_weights(row, at, in_features); });
      SFI_UNROLL
      for (int i = 0; i < Outputs * Rows; ++i) totals[i] += as_floats(sums[i]) * x[i % Rows].scale;
    }
    SFI_UNROLL
    for (int i = 0; i < kSums; i += kLanes) store(out + i, sum_each(totals + i));
  }
};

// A panel holds its rows' blocks transposed, as [block, group, vector of `Block`, kPanelVectors].
struct IntegerPanels {
  static constexpr int kChannels = 4 / kParts, kBytes = 1;
  static constexpr int kBlockWords = kBlockChannels / kChannels;
  static constexpr int kGroupSteps = sizeof(Block) / sizeof(Vec);
  static_assert(kDepthWords % kBlockWords == 0);

  static int64_t depth(int64_t channels) {
    return (channels + kVectorChannels - 1) / kVectorChannels * kParts * kLanes;
  }
  static int64_t vectors_before(int64_t word) {
    return (word + kBlockWords - 1) / kBlockWords * kLanes * kGroupSteps * kPanelVectors;
  }

  SFI_INLINE static void widen(const char* row, int64_t first, int words, int64_t channels,
                               float* to) {
    for (int i = 0; i < words; i += kParts * kLanes) {
      const Bits bytes = read_weights(row, (first + i) * kChannels, channels);
      for (int part = 0; part < kParts; ++part)
        store(to + i + part * kLanes, Integers::weights(bytes, part));
    }
  }

  // Adds one group's products with some rows of weights. It has so many vectors of bytes.
  template <int Vectors, int Columns>
  SFI_INLINE static void add_group(const Vec* group, const float* weights, int count, Vec* totals) {
    // With 16 registers, a product takes the place of one vector of rows, which is read anew.
    constexpr int kHeld = kLanes < 16 && kParts == 2 && Vectors == 3 ? 2 : Vectors;
    const Vec *starts = group, *scales = starts + kPanelVectors, *x = scales + kPanelVectors;
    Ints sums[Columns * Vectors];
    _Pragma("GCC unroll 32") for (int i = 0; i < Columns * Vectors; ++i) sums[i] =
        Integers::kWeightOffset ? (Ints)starts[i % Vectors] : Ints{};
    const auto add_vector = [&]() __attribute__((always_inline)) {
      SFI_UNROLL
      for (int part = 0; part < kParts; ++part, x += kPanelVectors, weights += kLanes) {
        Ints rows[kHeld];
        SFI_UNROLL
        for (int v = 0; v < kHeld; ++v) rows[v] = held((Ints)x[v]);
        SFI_UNROLL
        for (int column = 0; column < Columns; ++column) {
          const Ints word = held(Ints{} + load<int32_t>(weights + column * kWeightStride));
          if constexpr (kHeld < Vectors) asm("" : "+r"(x));
          SFI_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            Ints& sum = sums[column * Vectors + v];
            sum = Integers::add(sum, v < kHeld ? rows[v] : (Ints)x[v], word);
          }
        }
      }
    };
    if (count == kBlockVectors) {
      SFI_UNROLL
      for (int i = 0; i < kBlockVectors; ++i) add_vector();
    } else {
      _Pragma("GCC unroll 1") for (int i = 0; i < count; ++i) add_vector();
    }
    _Pragma("GCC unroll 32") for (int i = 0; i < Columns * Vectors; ++i)
        totals[i / Vectors * kPanelVectors + i % Vectors] +=
        as_floats(sums[i]) * scales[i % Vectors];
  }

  template <int Vectors, int Strips>
  [[gnu::noinline]] static void multiply(const Vec* panel, const float* weights, int words,
                                         bool is_first, NextWeights& next, Vec* sums) {
    constexpr int kColumns = Strips * kTileColumns;
    for (int i = 0; is_first && i < kColumns * kPanelVectors; ++i) sums[i] = Vec{};
    NextWeights own = next;
    for (int first = 0; first < words; first += kBlockWords) {
      const int count = min(words - first, kBlockWords) / (kParts * kLanes);
      for (int group = 0; group < kLanes; ++group, panel += kGroupSteps * kPanelVectors) {
        for (int i = 0; i < Strips * kParts; ++i) own.prefetch_some();
        add_group<Vectors, kColumns>(panel, weights + first + group, count, sums);
      }
    }
    next = own;
  }
};

void round_block(const Linear& p, int64_t row, int64_t number, Block& block) {
  with_format(p.dtype, [&](auto format) {
    const char* from = p.x + row * p.in_features * sizeof(typename decltype(format)::Scalar);
    round_block<decltype(format)>(from, number * kBlockChannels, p.in_features, block);
  });
}

void integer_operands(const Linear& p, float* operands) {
  for_operands(p.rows, IntegerProducts::operands_in(p.in_features),
               [&](int row, int64_t i, int64_t to) {
                 round_block(p, row, i, reinterpret_cast<Block*>(operands)[to]);
               });
}

void integer_linear(const Linear& p, const float* operands, int64_t begin, int64_t end) {
  with_format(p.dtype, [&](auto format) {
    linear_as<decltype(format), IntegerProducts>(p, operands, begin, end);
  });
}

void integer_pack(const Linear& p, int32_t begin, int32_t end, float* panels) {
  constexpr int kSteps = IntegerPanels::kGroupSteps;
  const int64_t count = IntegerProducts::operands_in(p.in_features);
  for (int32_t first = begin; first < end; first += kLanes) {
    Vec* to =
        reinterpret_cast<Vec*>(panels) + first % kPanelRows / kLanes +
        first / kPanelRows * IntegerPanels::vectors_before(IntegerPanels::depth(p.in_features));
    for (int64_t number = 0; number < count; ++number, to += kLanes * kSteps * kPanelVectors) {
      Block blocks[kLanes];
      for (int i = 0; i < kLanes; ++i) round_block(p, min(first + i, end - 1), number, blocks[i]);
      for (int step = 0; step < kSteps; ++step) {
        Vec square[kLanes];
        for (int i = 0; i < kLanes; ++i) square[i] = reinterpret_cast<const Vec*>(blocks + i)[step];
        transpose(square);
        for (int group = 0; group < kLanes; ++group)
          to[(group * kSteps + step) * kPanelVectors] = square[group];
      }
    }
  }
}

void integer_gemm(const Linear& p, const float* panels, int64_t begin, int64_t end,
                  float* scratch) {
  with_format(p.dtype, [&](auto format) {
    gemm_as<decltype(format), IntegerPanels>(p, panels, begin, end, scratch);
  });
}

}  // namespace
}  // namespace sfi::cpu
