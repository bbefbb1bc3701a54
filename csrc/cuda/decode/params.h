// What the kernels of one decode call share.
#pragma once

#include "cuda/scratch.h"
#include "cuda/tickets.h"

namespace sfi::cuda {

constexpr int kDecodeWarps = 4;
// A unit is one KV head of one row with up to this many of its queries, which fill the M dimension
// of the tensor cores. Queries are numbered head-in-group * q_len + t.
constexpr int kUnitQueries = 16;

// The blocks, all in a run, among which a unit's tiles are dealt.
struct alignas(8) Split {
  int32_t first, count;

  // Where the i-th of them leaves its partial result. A block has at most two: the unit that it
  // finishes for another block, and the one that it starts for another.
  SFI_DEVICE int slot(int i) const { return 2 * (first + i) + (i == 0); }
};

// The sizes, and what the main loop leaves for the evidence.
struct DecodeLayout {
  int32_t batch, heads, group, q_len;
  int32_t queries, units_per_head;  // for each KV head
  int32_t tokens;                   // max_pages * page_size

  // In the workspace, and only with scores.
  Split* splits;  // [units]
  Scratch scratch;
  float* logits;            // a plane for each query of each head
  Softmax* candidate_sums;  // over J: [unit + block, kDecodeWarps, kUnitQueries]
  int32_t pieces;           // the blocks that share one head's J
  float* head_totals;       // [batch, q_heads, pieces], if q_len > 1
  float* totals;            // [batch, heads, pieces]

  SFI_DEVICE int64_t unit(int b, int h, int query) const {
    return (int64_t{b} * heads + h) * units_per_head + query / kUnitQueries;
  }
  SFI_DEVICE float* logits_of(int b, int h, int query) const {
    return logits + scratch.offset(b, h * queries + query);
  }
};

struct DecodeParams : Args<sfi_decode_params>, DecodeLayout {
  int32_t head_dim, v_dim;
  int32_t blocks;     // of the main loop
  float inner_scale;  // the scale, divided by the softcap if there is one
  int32_t* fault;
  sfi_tensor value_fit, selection;  // for the extra key, as in EstimateParams

  // In the workspace.
  Tickets tickets;
  Softmax* partial_sums;  // [slots, kUnitQueries]
  float* partial_out;     // [slots, kUnitQueries, v_dim], not yet divided by the sums

  SFI_DEVICE char* row_of(const sfi_tensor& t, int b, int h, int query) const {
    return at(t, b, query % q_len, h * group + query / q_len);
  }
  SFI_DEVICE bool reads_all(int b) const {
    return !present(recent_start) || (present(slow) && read<uint8_t>(slow, b));
  }

  // Completes a denominator. Returns the factor that normalises sums taken at its former `max`.
  SFI_DEVICE float complete(int q_head, Softmax& total) const {
    const float max = total.max;
    if (present(sink_logits)) total.add({read<float>(sink_logits, q_head), 1});
    return fast_exp(max - total.max) * total.inverse();
  }

  SFI_DEVICE float finish(int b, int h, int query, Softmax total, bool write_lse) const {
    const int q_head = h * group + query / q_len;
    const float factor = complete(q_head, total);
    if (write_lse) hw::store(at<float>(lse, b, q_head, query % q_len), total.lse());
    return factor;
  }
};

}  // namespace sfi::cuda
