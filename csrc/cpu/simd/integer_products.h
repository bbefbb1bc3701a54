// Linear layers that round x to int8, and multiply it with int8 weights in integers.
//
// Real activations have outliers, so each small group of channels has a scale of its own. A group
// is the channels that share a lane in a block of a few vectors of bytes. Its products therefore
// add up in that lane, and become floats only once for each block.
//
// x86 wants one factor unsigned. So each weight is raised by 128, and a sum starts that much lower.
#pragma once

#include "cpu/simd/gemm.h"
#include "cpu/simd/linear.h"

namespace sfi::cpu {
namespace {

using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Word = Vec[4];  // the four channels of each lane

// A code stands for so much in the first two channels of a word, and in its last two.
struct Steps {
  Vec halves[2];
};

SFI_INLINE Vec at_least_normal(Vec x) { return max(x, splat(__FLT_MIN__)); }

// The nearest integer, for a number below 2^22. Unlike a cast, it is defined for NaN.
SFI_INLINE Bits nearest(Vec x) {
  const Vec shift = splat(0x1.8p23f);  // Its last bit is worth 1.
  return (Bits)(x + shift) - (Bits)shift;
}

#if defined(SFI_VNNI)
// One instruction adds a word's four products to a sum of 32 bits.
struct Integers {
  static constexpr int kBlockVectors = 8;
  static constexpr bool kNeedsRegister = false;  // for a product

  // Turns a sum into a float.
  struct Scale {
    Vec unit;
  };
  SFI_INLINE static Steps choose(const Word* x, Scale& scale) {
    Vec largest{};
    for (int v = 0; v < kBlockVectors; ++v) {
      for (const Vec own : x[v]) largest = max(magnitude(own), largest);
    }
    scale.unit = at_least_normal(largest / 127);
    return {{scale.unit, scale.unit}};
  }
  SFI_INLINE static Vec total(Ints sum, Scale scale) {
    return __builtin_convertvector(sum, Vec) * scale.unit;
  }
  // From the sums of the codes in each half.
  SFI_INLINE static Ints start(Bits low, Bits high) { return (Ints)((low + high) * -128); }
  SFI_INLINE static Ints add(Ints sum, Ints x, Ints weights) {
#if SFI_LANES == 16
    return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)weights, (__m512i)x);
#else
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)weights, (__m256i)x);
#endif
  }
};
#else
// `maddubs` adds a pair of products in 16 bits. Widening each such sum would take as long again, so
// a lane keeps two sums of 16 bits for a whole block. Each has a step of its own, which makes it
// exact:
//
// - `maddubs` saturates. It cannot while a pair of channels adds up to at most 128: 255 * 128 fits.
// - The sums wrap around, so only their last values must fit. They do if the magnitudes of their
//   eight channels add up to at most 255, since no weight exceeds 128.
struct Integers {
  static constexpr int kBlockVectors = 4;
  static constexpr bool kNeedsRegister = true;

  // The two steps are whole multiples of the unit, so one instruction weighs and adds both sums.
  struct Scale {
    Vec unit;
    Ints multiples;
  };
  SFI_INLINE static Steps choose(const Word* x, Scale& scale) {
    Vec least[2] = {};
    for (int half = 0; half < 2; ++half) {
      Vec largest{}, sum{};
      for (int v = 0; v < kBlockVectors; ++v) {
        const Vec a = x[v][2 * half], b = x[v][2 * half + 1];
        largest = max(max(magnitude(a), magnitude(b)), max(magnitude(a + b), largest));
        sum += magnitude(a) + magnitude(b);
      }
      least[half] = max(largest / 127, sum / 251);  // Rounding adds up to a half for each channel.
    }
    scale.unit = at_least_normal(max(least[0], least[1]) / 16384);
    const Bits low = nearest(least[0] / scale.unit) + 1, high = nearest(least[1] / scale.unit) + 1;
    scale.multiples = (Ints)(low | high << 16);
    return {{__builtin_convertvector((Ints)low, Vec) * scale.unit,
             __builtin_convertvector((Ints)high, Vec) * scale.unit}};
  }
  SFI_INLINE static Vec total(Ints sums, Scale scale) {
#if SFI_LANES == 16
    const auto both = (Ints)_mm512_madd_epi16((__m512i)sums, (__m512i)scale.multiples);
#elif SFI_LANES == 8
    const auto both = (Ints)_mm256_madd_epi16((__m256i)sums, (__m256i)scale.multiples);
#else
    const auto low = (Bits)((Ints)((Bits)sums << 16) >> 16), multiples = (Bits)scale.multiples;
    const auto both = (Ints)(low * (multiples & 0xffff) + (Bits)(sums >> 16) * (multiples >> 16));
#endif
    return __builtin_convertvector(both, Vec) * scale.unit;
  }
  SFI_INLINE static Ints start(Bits low, Bits high) {
    return (Ints)((low * -128 & 0xffff) | high * -128 << 16);
  }
  SFI_INLINE static Ints add(Ints sum, Ints x, Ints weights) {
#if SFI_LANES == 16
    const auto pairs = (Shorts)_mm512_maddubs_epi16((__m512i)weights, (__m512i)x);
#elif SFI_LANES == 8
    const auto pairs = (Shorts)_mm256_maddubs_epi16((__m256i)weights, (__m256i)x);
#else
    using Signed = int16_t __attribute__((vector_size(4 * kLanes)));
    const auto even = (Shorts)((Signed)((Shorts)x << 8) >> 8), odd = (Shorts)((Signed)x >> 8);
    const Shorts pairs = ((Shorts)weights & 0xff) * even + ((Shorts)weights >> 8) * odd;
#endif
    // Unless it is held, the compiler may reorder the additions, and spill the products.
    return held((Ints)((Shorts)sum + pairs));
  }
};
#endif

constexpr int kVectorChannels = 4 * kLanes, kBlockVectors = Integers::kBlockVectors;
constexpr int kBlockChannels = kBlockVectors * kVectorChannels;
static_assert(kOperandChannels % kBlockChannels == 0);

// A block of one row of x. Lane i of each vector belongs to group i.
struct Block {
  Ints start;
  Integers::Scale scale;
  Ints words[kBlockVectors];
};
static_assert(sizeof(Block) <= kBlockChannels * sizeof(float));

SFI_INLINE Ints raised(Bits weights) { return (Ints)(weights ^ 0x80808080u); }

template <class Format>
void round_block(const char* row, int64_t first, int64_t channels, Block& block) {
  Word x[kBlockVectors];
  Vec invalid{};
  for (int v = 0; v < kBlockVectors; ++v) {
    Vec in_order[4] = {};
    for (int i = 0; i < 4; ++i) {
      const int64_t channel = first + v * kVectorChannels + i * kLanes;
      if (channel < channels) in_order[i] = read_words<Singles, Format>(row, channel, channels);
    }
    transpose_quads(in_order, x[v]);
    for (const Vec own : x[v]) invalid += own * 0;
  }
  const Steps steps = Integers::choose(x, block.scale);
  Bits sums[2] = {};
  for (int v = 0; v < kBlockVectors; ++v) {
    Bits word{};
    for (int i = 0; i < 4; ++i) {
      const Bits code = nearest(x[v][i] / steps.halves[i / 2]);
      sums[i / 2] += code, word |= (code & 0xff) << 8 * i;
    }
    block.words[v] = (Ints)word;
  }
  block.start = Integers::start(sums[0], sums[1]);
  block.scale.unit += invalid;  // NaN and infinity give NaN.
}

// Zeros stand in past a row's end.
SFI_INLINE Bits read_weights(const char* row, int64_t channel, int64_t channels) {
  if (__builtin_expect(channel + kVectorChannels <= channels, 1)) return load<Bits>(row + channel);
  Bits padded{};
  if (channel < channels) __builtin_memcpy(&padded, row + channel, channels - channel);
  return padded;
}

// Each block of weights is held in registers while all rows pass. x is kept as [block, row]. It
// often exceeds the L1 cache, and in this order each of its blocks comes from L2 once for all
// streams.
struct IntegerProducts {
  using Operand = Block;
  static constexpr int kBytes = 1;
  static int64_t operands_in(int64_t channels) {
    return (channels + kBlockChannels - 1) / kBlockChannels;
  }

  // Their blocks take half of the registers on x86.
  static constexpr int kHeldStreams = (kLanes < 16 ? 8 : 16) / kBlockVectors;

  // Adds a block's products to `totals`. `read` takes a stream and a vector's number.
  template <class Read>
  SFI_INLINE static void add_block(const Block* x, int rows, Vec* totals, Read read) {
    SFI_UNROLL
    for (int first = 0; first < kStreams; first += kHeldStreams) {
      Ints bytes[kBlockVectors][kHeldStreams];
      SFI_UNROLL
      for (int i = 0; i < kBlockVectors * kHeldStreams; ++i) {
        const int o = i / kBlockVectors, v = i % kBlockVectors;
        bytes[v][o] = held(raised(read(first + o, v)));
      }
      _Pragma("GCC unroll 4") for (int r = 0; r < rows; ++r) {
        Ints sums[kHeldStreams];
        SFI_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) {
          const Ints own = held(x[r].words[v]);
          SFI_UNROLL
          for (int o = 0; o < kHeldStreams; ++o)
            sums[o] = Integers::add(v ? sums[o] : x[r].start, own, bytes[v][o]);
        }
        SFI_UNROLL
        for (int o = 0; o < kHeldStreams; ++o)
          totals[r * kStreams + first + o] += Integers::total(sums[o], x[r].scale);
      }
    }
  }

  [[gnu::noinline]] static void multiply(const char* const* weights, const Block* x, int rows,
                                         int64_t in_features, float* out) {
    Vec totals[kStreamedRows * kStreams];
    for (int i = 0; i < rows * kStreams; i += kLanes) {
      SFI_UNROLL
      for (int j = 0; j < kLanes; ++j) totals[i + j] = held(Vec{});
    }
    const int64_t distance = prefetch_bytes(rows);
    int64_t first = 0;
    for (; first + kBlockChannels <= in_features; first += kBlockChannels, x += rows) {
      add_block(x, rows, totals, [&](int o, int v) __attribute__((always_inline)) {
        const char* from = weights[o] + first + v * kVectorChannels;
        if (v * kVectorChannels % kLine == 0) prefetch(from + distance);
        return load<Bits>(from);
      });
    }
    if (first < in_features) {
      add_block(x, rows, totals, [&](int o, int v) {
        return read_weights(weights[o], first + v * kVectorChannels, in_features);
      });
    }
    for (int i = 0; i < rows * kStreams; i += kLanes) store(out + i, sum_each(totals + i));
  }
};

// A panel holds its rows' blocks transposed, as [block, group, vector of `Block`, kPanelVectors].
struct IntegerPanels {
  static constexpr int kChannels = 4, kBytes = 1, kDepth = 128;
  static constexpr int kBlockWords = kBlockChannels / kChannels;
  static constexpr int kGroupSteps = sizeof(Block) / sizeof(Vec);
  static constexpr int kScaleVectors = sizeof(Integers::Scale) / sizeof(Vec);
  static_assert(kDepth % kBlockWords == 0);

  static int64_t depth(int64_t channels) {
    return IntegerProducts::operands_in(channels) * kBlockWords;
  }
  static int64_t vectors_before(int64_t word) {
    return word / kBlockVectors * kGroupSteps * kPanelVectors;
  }

  SFI_INLINE static void widen(const char* row, int64_t first, int words, int64_t channels,
                               float* to) {
    for (int i = 0; i < words; i += kLanes) {
      const int64_t channel = (first + i) * kChannels;
      store(to + i, raised(read_weights(row, channel, channels)));
    }
  }

  // Adds one group's products with some rows of weights.
  template <int Vectors, int Columns>
  SFI_INLINE static void add_group(const Vec* group, const float* weights, Vec* totals) {
    // With 16 registers, a product takes the place of one vector of rows, which is read anew.
    constexpr int kHeld = kLanes < 16 && Integers::kNeedsRegister && Vectors == 3 ? 2 : Vectors;
    const Vec *starts = group, *scales = starts + kPanelVectors;
    const Vec* x = scales + kScaleVectors * kPanelVectors;
    Ints sums[Vectors][Columns];
    SFI_UNROLL
    for (int step = 0; step < kBlockVectors; ++step) {
      Ints rows[kHeld];
      SFI_UNROLL
      for (int v = 0; v < kHeld; ++v) rows[v] = held((Ints)x[step * kPanelVectors + v]);
      SFI_UNROLL
      for (int column = 0; column < Columns; ++column) {
        const Ints word =
            held(Ints{} + load<int32_t>(weights + column * kWeightStride + step * kLanes));
        if constexpr (kHeld < Vectors) asm("" : "+r"(x));
        SFI_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Ints own = v < kHeld ? rows[v] : (Ints)x[step * kPanelVectors + v];
          sums[v][column] = Integers::add(step ? sums[v][column] : (Ints)starts[v], own, word);
        }
      }
    }
    SFI_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      Vec parts[kScaleVectors];
      SFI_UNROLL
      for (int i = 0; i < kScaleVectors; ++i) parts[i] = held(scales[i * kPanelVectors + v]);
      const auto scale = load<Integers::Scale>(parts);
      SFI_UNROLL
      for (int column = 0; column < Columns; ++column)
        totals[column * kPanelVectors + v] += Integers::total(sums[v][column], scale);
    }
  }

  template <int Vectors, int Strips>
  [[gnu::noinline]] static void multiply(const Vec* panel, const float* weights, int words,
                                         bool is_first, NextWeights& next, Vec* sums) {
    constexpr int kColumns = Strips * kTileColumns;
    for (int i = 0; is_first && i < kColumns * kPanelVectors; ++i) sums[i] = Vec{};
    NextWeights own = next;
    for (int first = 0; first < words; first += kBlockWords) {
      for (int i = 0; i < Strips * kBlockWords / kWordsBetweenPrefetches; ++i) own.prefetch_some();
      _Pragma("GCC unroll 1") for (int group = 0; group < kLanes;
                                   ++group, panel += kGroupSteps * kPanelVectors) {
        asm volatile("" ::: "memory");  // No registers are left to hold `sums` between groups.
        add_group<Vectors, kColumns>(panel, weights + first + group, sums);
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
  const int64_t count = IntegerProducts::operands_in(p.in_features);
  for (int row = 0; row < p.rows; ++row) {
    for (int64_t i = 0; i < count; ++i)
      round_block(p, row, i, reinterpret_cast<Block*>(operands)[i * p.rows + row]);
  }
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
