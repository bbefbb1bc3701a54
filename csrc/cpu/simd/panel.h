// The register tile behind a prompt's matrix products, in linear layers and in attention alike.
//
// The many rows of a prompt lie along the lanes, in panels that are transposed once. The other
// operand is broadcast one word at a time, so weights, keys and values keep their own order.
#pragma once

#include "cpu/simd/formats.h"

namespace sfi::cpu {
namespace {

// A tile's sums, one panel step and one broadcast word fill the registers.
constexpr int kPanelVectors = 3, kPanelRows = kPanelVectors * kLanes;
constexpr int kTileColumns = kLanes == 16 ? 8 : 4;

// A word holds one channel as a float.
struct Singles {
  static constexpr int kChannels = 1;
  template <class Format>
  SFI_INLINE static Vec words(const char* from) {
    return Format::widen(from);
  }
  // Word i holds lane i of `part(0)`, and with two channels that of `part(1)` too.
  template <class Part>
  SFI_INLINE static Vec zipped(Part part) {
    return part(0);
  }
  SFI_INLINE static Vec scaled(Vec words, float scale) { return words * scale; }
  SFI_INLINE static Vec add(Vec sum, Vec a, Vec b) { return a * b + sum; }
};

#if defined(__AVX512BF16__)
// A word holds two channels as bf16, which one instruction multiplies.
struct Pairs {
  static constexpr int kChannels = 2;
  SFI_INLINE static Vec joined(Vec low, Vec high) { return (Vec)_mm512_cvtne2ps_pbh(high, low); }
  template <class Part>
  SFI_INLINE static Vec zipped(Part part) {
    const Ints order = iota() * 0x10001 + (kLanes << 16);
    return (Vec)_mm512_permutexvar_epi16((__m512i)order, (__m512i)joined(part(0), part(1)));
  }
  template <class Format>
  SFI_INLINE static Vec words(const char* from) {
    if constexpr (std::is_same_v<Format, BFloat16>) return load(from);
    return joined(Format::widen(from),
                  Format::widen(from + kLanes * sizeof(typename Format::Scalar)));
  }
  SFI_INLINE static Vec scaled(Vec words, float scale) {
    return zipped([&](int odd) {
      return (Vec)(odd ? (Bits)words & 0xffff0000u : (Bits)words << 16) * scale;
    });
  }
  SFI_INLINE static Vec add(Vec sum, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
  }
};

template <class Format>
using WordsFor = std::conditional_t<std::is_same_v<Format, BFloat16>, Pairs, Singles>;
#else
template <class Format>
using WordsFor = Singles;
#endif

template <class Words>
SFI_INLINE int64_t words_in(int64_t channels) {
  return (channels + Words::kChannels - 1) / Words::kChannels;
}

// One vector of a row's words, from `word` on. Zeros stand in past the row's `channels`.
template <class Words, class Format>
SFI_INLINE Vec read_words(const char* row, int64_t word, int64_t channels) {
  constexpr int64_t kBytes = sizeof(typename Format::Scalar), kWhole = kLanes * Words::kChannels;
  const int64_t first = word * Words::kChannels;
  if (__builtin_expect(first + kWhole <= channels, 1))
    return Words::template words<Format>(row + first * kBytes);
  char padded[kWhole * kBytes] = {};
  __builtin_memcpy(padded, row + first * kBytes, (channels - first) * kBytes);
  return Words::template words<Format>(padded);
}

// Writes the first `count` lanes, or all, in the format.
template <class Format>
SFI_INLINE void write_at_most(char* to, Vec v, int64_t count) {
  const auto narrow = Format::narrow(v);
  if (__builtin_expect(count >= kLanes, 1)) return store(to, narrow);
  __builtin_memcpy(to, &narrow, count * sizeof(typename Format::Scalar));
}

SFI_INLINE void transpose(Vec (&square)[kLanes]) {
  SFI_UNROLL
  for (int size = 1; size < kLanes; size *= 2) {
    Vec next[kLanes];
    SFI_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = shuffle<Unzip<kLanes, 0>>(square[2 * i], square[2 * i + 1], Lanes{});
      next[i + kLanes / 2] = shuffle<Unzip<kLanes, 1>>(square[2 * i], square[2 * i + 1], Lanes{});
    }
    SFI_UNROLL
    for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  }
}

// Fills a panel of [words, kPanelVectors] from `row(i)` for i below `rows`. Its last vector is
// completed with copies of the last row, and it has room for whole vectors of words.
template <class Words, class Format, class Row>
SFI_INLINE void pack_panel(int rows, int64_t channels, Row row, Vec* panel) {
  for (int v = 0; v * kLanes < rows; ++v) {
    const char* from[kLanes];
    for (int i = 0; i < kLanes; ++i) from[i] = row(min(v * kLanes + i, rows - 1));
    for (int64_t word = 0; word < words_in<Words>(channels); word += kLanes) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i)
        square[i] = read_words<Words, Format>(from[i], word, channels);
      transpose(square);
      for (int i = 0; i < kLanes; ++i) panel[(word + i) * kPanelVectors + v] = square[i];
    }
  }
}

// Calls body(row, first column, vector) for all of [columns, kPanelVectors], read row by row.
template <class Body>
SFI_INLINE void unpack_panel(int rows, int columns, const Vec* panel, Body body) {
  for (int v = 0; v * kLanes < rows; ++v) {
    for (int column = 0; column < columns; column += kLanes) {
      Vec square[kLanes];
      for (int i = 0; i < kLanes; ++i)
        square[i] = panel[min(column + i, columns - 1) * kPanelVectors + v];
      transpose(square);
      for (int i = 0; i < min(kLanes, rows - v * kLanes); ++i)
        body(v * kLanes + i, column, square[i]);
    }
  }
}

template <int Vectors, int Columns = kTileColumns>
struct PanelTile {
  Vec sums[Columns][Vectors] = {};

  // Adds a panel's step times `words[column * stride]`.
  template <class Words>
  SFI_INLINE void add(const Vec* step, const float* words, int64_t stride) {
    Vec rows[Vectors];
    SFI_UNROLL
    for (int v = 0; v < Vectors; ++v) rows[v] = held(step[v]);
    SFI_UNROLL
    for (int column = 0; column < Columns; ++column) {
      const Vec word = held((Vec)(Bits{} + load<uint32_t>(words + column * stride)));
      SFI_UNROLL
      for (int v = 0; v < Vectors; ++v)
        sums[column][v] = Words::add(sums[column][v], rows[v], word);
    }
  }

  // Calls body(the place in a panel that starts at this tile, the vector's number, its sum).
  template <class Body>
  SFI_INLINE void for_each(Vec* panel, Body body) const {
    SFI_UNROLL
    for (int column = 0; column < Columns; ++column) {
      SFI_UNROLL
      for (int v = 0; v < Vectors; ++v) body(panel[column * kPanelVectors + v], v, sums[column][v]);
    }
  }
};

// Calls body(count) with the vectors that so many rows of a panel take, as a constant.
template <class Body>
SFI_INLINE void with_vectors(int rows, Body body) {
  if (rows > 2 * kLanes) return body(std::integral_constant<int, 3>{});
  if (rows > kLanes) return body(std::integral_constant<int, 2>{});
  body(std::integral_constant<int, 1>{});
}

}  // namespace
}  // namespace sfi::cpu
