// The boundary between the code that divides work, built once, and the vector loops under simd/,
// built for each instruction set.
//
// Hazard: the linker keeps one copy of an inline function that both sides use, perhaps the one with
// AVX-512 in it. So this header has only data, and simd/ uses no function of the standard library.
#pragma once

#include <cstdint>

#include "sfi/sfi.h"

namespace sfi::cpu {

// Arrays of floats in the workspace have this many to spare, so that loops may overrun their end.
constexpr int kSlack = 64;
// A KV head's queries, numbered head-in-group * q_len + t, are processed four at a time.
constexpr int kQuad = 4;

// A running softmax for one quad of queries. `sum` holds partial sums: lane i belongs to query
// i % 4. The quad's four accumulators of `padded_dim` floats follow, in the kernel's channel order.
struct alignas(64) QuadState {
  float max[16];
  float sum[16];
};

// K, V or the scales of one head. Strides count bytes.
struct Rows {
  const char* base;
  int64_t page_stride, token_stride, head_stride;
};

// A list of tokens: entries [begin, end) of `indices`, or without them those very positions.
struct Tokens {
  const int32_t* indices;
  int32_t begin, end;
  const int32_t* pages;  // null for a packed buffer, which is one page that every query sees whole
  int32_t page_size;
};

// What all the work of one decode call shares.
struct DecodeShape {
  int32_t dtype, cache_dtype, head_dim, v_dim, group, q_len;
  int32_t padded_head_dim, padded_dim;  // the latter of values; both in whole steps of any width
  int32_t quads;                        // for each KV head
  int64_t quad_bytes;                   // a QuadState with its accumulators
  float scale, softcap;
};

// Attention of some neighbouring KV heads of one row over one chunk of tokens.
struct Chunk {
  Rows k, v, scales;  // the last only for fp8
  bool is_mla;
  Tokens tokens;
  int32_t heads, seq_len;
  const char* q;  // the first head's first query
  int64_t q_token_stride, q_head_stride;
  char* states;  // out: `quads` states for each head
  int64_t states_head_stride;
  float* logits;  // optional out: [heads, queries, logits_stride], by position
  int64_t logits_stride;
  const float* corrections;  // optional: [heads, queries, corrected], for the row's last tokens
  int32_t corrected;
};

// What rounding one key to fp8 took from its product with each query.
struct Correction {
  int32_t dtype, head_dim, queries;
  const float* q;  // [queries, head_dim]
  const char *exact, *codes;
  float scale;
  float* out;  // It is left as it is unless `codes` are a rounding of `exact`.
  int64_t out_stride;
};

// Combines the chunks of one KV head of one row.
struct Merge {
  const char* states;  // [chunks, quads]
  int32_t chunks;
  const float* sink_logits;
  char* out;
  int64_t out_token_stride, out_head_stride;
  float* lse;
  int64_t lse_head_stride;
  const float *unread_logits, *unread_values;  // optional: the extra key of each query
  float unread_share;                          // of its weight, which goes to its value
};

// The keys of one group and KV head, and the place of their record.
struct Record {
  int32_t dtype, head_dim, count;
  bool is_fine;
  const char* const* keys;
  const float* scales;  // one for each key; read only for fp8
  uint32_t* words;
};

// Scores groups [begin, end) of one KV head of one row from their records.
struct Scan {
  const char* records;
  int64_t record_stride;
  const int32_t* table;
  int32_t begin, end, head_dim, queries;
  const float* q;        // [queries, head_dim], scaled
  const float* anchors;  // [queries], with room for a whole quad
  float* scores;         // out, by position
  bool is_fine;
  float* group_logits;  // optional out: [quads, groups, kQuad]
  int64_t quad_stride;
};

// The extra key of one quad of queries. common/unread.h explains the terms.
struct Estimate {
  int32_t queries, groups, head_dim, v_dim;
  const float* q;                      // [kQuad, head_dim], scaled
  const float *group_logits, *counts;  // [groups, kQuad]; the counts are 0 up to a whole vector
  const float *value_mean, *key_size;
  const float *value_deviation, *slope;  // null for MLA
  int64_t slope_stride;
  float softcap, rounding, boost, slope_share;
  float *logits, *values;  // out: [queries] and [queries, v_dim]
};

enum class WeightFormat {
  kLikeInput,
  kInt8,         // with a scale for each output
  kInt8Dynamic,  // the same, and x is rounded to int8 too: see simd/integer_products.h
};

// out = x weight' * scale + bias, where every array is contiguous. x, the bias and out have
// `dtype`.
struct Linear {
  WeightFormat weights;
  int32_t dtype, rows;
  int64_t in_features, out_features;
  const char *x, *weight;
  const float* scale;  // for int8
  const char* bias;    // optional
  char* out;
};

// Up to this many rows, the weights stream through the registers.
constexpr int32_t kStreamedRows = 16;
// A panel of rows has this many with the widest vectors, and a divisor of it with others.
constexpr int kWidestPanel = 48;
// A linear layer for many rows works on blocks of at most this size.
constexpr int kGemmRows = 8 * kWidestPanel, kGemmOutputs = 64;
constexpr int kGemmScratch = kGemmOutputs * (kGemmRows + 512);  // floats

constexpr int kOperandChannels = 512;

struct LinearKernels {
  // `operands` is aligned, and holds a float for each of x, in whole runs of kOperandChannels.
  void (*operands)(const Linear&, float* operands);
  // Computes outputs [begin, end) of every row.
  void (*stream)(const Linear&, const float* operands, int64_t begin, int64_t end);
  // Packs rows [begin, end) of x. `panels` is as `operands`, with whole panels of kWidestPanel.
  void (*pack)(const Linear&, int32_t begin, int32_t end, float* panels);
  // As `stream`, for at most kGemmRows rows.
  void (*gemm)(const Linear&, const float* panels, int64_t begin, int64_t end, float* scratch);
};

constexpr int kPrefillTokens = 64;      // of a tile of K and V
constexpr int kPrefillStateFloats = 8;  // for each query, beside its channels and its sums

// Queries [begin, end) of one KV head of one row, numbered token * group + head in the group. Each
// sees the `cached` tokens in the pages, and the first `seen[token]` new ones.
struct PrefillBlock {
  int32_t dtype, head_dim, v_dim, group, begin, end;
  const char* q;
  int64_t q_token_stride, q_head_stride;
  Rows k, v;
  const int32_t* seen;
  Rows old_k, old_v, old_scales;  // the last only for fp8
  bool is_mla;
  const int32_t* pages;
  int32_t page_size, cached;
  float scale, softcap;
  const float* sink_logits;  // optional: [group]
  char* out;
  int64_t out_token_stride, out_head_stride;
};

constexpr int kStridedDims = 6;

// Dimension 0 is the innermost, where a stride is one item or 0. Strides count bytes.
struct Strided {
  char* data;
  int32_t dtype;
  int64_t strides[kStridedDims];
};

enum class Arithmetic { kCopy, kAdd, kSubtract, kMultiply, kDivide };

// out = a op b, or without b, a op number. A copy within one dtype takes any; all else floats.
struct Elementwise {
  Arithmetic op;
  int64_t shape[kStridedDims];
  Strided out, a, b;
  float number;
};

// Arrays in the Selector's steps start at the first position of J and have `n` entries.
struct Kernels {
  // For each head and quad, `scratch` holds kQuad * padded_head_dim floats, and quad_bytes.
  void (*attend)(const DecodeShape&, const Chunk&, float* scratch);
  void (*merge)(const DecodeShape&, const Merge&);
  // Step 1. Overwrites the logits.
  void (*evidence)(const DecodeShape&, float* logits, int64_t stride, int32_t n, float alpha,
                   float* scores);
  // Step 2, the part that heads share, as a logarithm.
  void (*position_prior)(const sfi_select_params&, int32_t n, float* prior);
  // Steps 2 to 4: turns key norms into z'. `scratch` holds 3 n floats.
  void (*fuse)(const sfi_select_params&, const float* evidence, const float* prior, int32_t n,
               float* z, float* scratch);
  // Step 5, in place. Leaves z'', or exp(z'') if blocks are to be summed.
  void (*exclude)(const sfi_select_params&, float* z, int64_t stride, int32_t heads, int32_t n);
  // Step 6. Writes the min(k, n) best places in ascending order. `scratch` holds n integers.
  void (*topk)(const float* scores, int32_t n, int32_t k, int32_t* places, int32_t* scratch);
  void (*gather)(const Rows&, const Tokens&, int32_t row_bytes, char* out, int64_t out_stride);
  float (*norm)(int32_t dtype, const char* row, int32_t head_dim);
  // Writes a row's fp8 codes, and returns their scale.
  float (*quantize)(int32_t dtype, const char* row, int32_t head_dim, char* codes);
  void (*correct)(const Correction&);
  void (*widen)(int32_t dtype, const char* row, int32_t head_dim, float scale, float* out);
  // Of one query's logits with at most kSlack keys, and of `extra`.
  float (*lse)(int32_t dtype, const char* q, const char* const* keys, int32_t count,
               int32_t head_dim, float scale, float extra);
  void (*build_record)(const Record&);
  // `scratch` is aligned, and holds whole quads of queries twice, with head_dim rounded up to 64.
  void (*scan)(const Scan&, float* scratch);
  // Subtracts each channel's mean from [count, dim], and gives it with the standard deviation.
  void (*centre)(float* rows, int32_t count, int32_t dim, float* mean, float* deviation);
  // Of centred rows, as [key channel, value channel].
  void (*covariance)(const float* keys, const float* values, int32_t count, int32_t dim,
                     int32_t v_dim, float* out, int64_t out_stride);
  void (*estimate)(const Estimate&);
  LinearKernels linear;
  // cpu/prefill.cpp sizes `scratch`.
  void (*prefill)(const PrefillBlock&, float* scratch);
  void (*elementwise)(const Elementwise&);
};

}  // namespace sfi::cpu
