// The Selector and top-k of blocks.
#include <cstring>
#include <numeric>

#include "common/backend.h"
#include "cpu/isa.h"
#include "cpu/paging.h"
#include "cpu/threads.h"

namespace sfi::cpu {
namespace {

// Ranks the aligned blocks that meet positions [begin, end), where scores[0] belongs to `begin`.
// Writes the best k in ascending order and returns how many there are. `scratch` holds
// 2 (end - begin + kSlack) floats.
int32_t top_blocks(const Kernels& simd, const float* scores, int32_t begin, int32_t end,
                   int32_t block_size, int32_t k, int32_t* blocks, float* scratch) {
  if (begin >= end) return 0;
  const int32_t first = begin / block_size, n = (end - 1) / block_size - first + 1;
  if (block_size > 1) {
    // Summing in double makes the ranking independent of the order of the additions.
    for (int64_t i = 0; i < n; ++i) {
      const int64_t from = std::max<int64_t>((first + i) * block_size, begin) - begin;
      const int64_t to = std::min<int64_t>((first + i + 1) * block_size, end) - begin;
      scratch[i] = static_cast<float>(std::accumulate(scores + from, scores + to, 0.0));
    }
    scores = scratch;
  }
  simd.topk(scores, n, k, blocks, reinterpret_cast<int32_t*>(scratch + n));
  const int32_t count = std::min(k, n);
  for (int32_t i = 0; i < count; ++i) blocks[i] += first;
  return count;
}

class Select {
 public:
  Select(const sfi_context& context, const Args<sfi_select_params>& params, Arena& arena)
      : context_(context),
        p_(params),
        batch_(p_.scores.shape[0]),
        heads_(p_.scores.shape[1]),
        wave_(wave_rows(context, batch_)),
        stride_(round_up(p_.scores.shape[2] + kSlack, 32) + 16),
        rows_(arena.take<int64_t>(wave_)),
        prior_(arena.take<float>(wave_ * stride_)),
        z_(arena.take<float>(wave_ * heads_ * stride_)),
        scratch_(arena.take<float>(thread_count(context) * 3 * stride_)) {}

  void run() {
    for (int64_t b = 0; b < batch_;) {
      int64_t count = 0;
      for (; b < batch_ && count < wave_; ++b) {
        if (enabled(p_.rows, b)) rows_[count++] = b;
      }
      run_wave(count);
    }
  }

 private:
  static constexpr int64_t kPagesAhead = 8;
  static constexpr int32_t kPiece = 2048;  // positions; a multiple of every vector width

  int32_t seq_len(int64_t i) const { return *at<int32_t>(p_.seq_lens, rows_[i]); }
  // The size of J for the i-th row of the wave.
  int32_t size(int64_t i) const { return std::max(seq_len(i) - p_.recent - p_.sink, 0); }

  void run_wave(int64_t count) {
    int64_t longest = 0;
    for (int64_t i = 0; i < count; ++i) {
      longest = std::max<int64_t>(longest, size(i));
      cpu::count(p_.step, SFI_BYTES_READ, heads_ * size(i) * item_bytes(p_.key_norms));
    }
    const int64_t bytes = count * heads_ * longest * 16, pieces = ceil_div(longest, kPiece);
    for_each(context_, count, bytes,
             [&](int64_t i, int32_t) { simd_.position_prior(p_, size(i), prior_ + i * stride_); });
    for_each(context_, count * heads_, bytes, [&](int64_t i, int32_t worker) {
      fuse(i / heads_, i % heads_, z_ + i * stride_, scratch_ + worker * 3 * stride_);
    });
    for_each(context_, count * pieces, bytes, [&](int64_t i, int32_t) {
      const int64_t row = i / pieces;
      const auto begin = static_cast<int32_t>(i % pieces * kPiece);
      simd_.exclude(p_, z_ + row * heads_ * stride_ + begin, stride_, static_cast<int32_t>(heads_),
                    std::min(size(row) - begin, kPiece));
    });
    for_each(context_, count * heads_, bytes, [&](int64_t i, int32_t worker) {
      choose(i / heads_, i % heads_, z_ + i * stride_, scratch_ + worker * 3 * stride_);
    });
  }

  void fuse(int64_t i, int64_t h, float* z, float* scratch) const {
    const int32_t n = size(i);
    if (n == 0) return;
    const int32_t* pages = at<int32_t>(p_.block_table, rows_[i]);
    const int64_t page_size = p_.key_norms.shape[1], step = p_.key_norms.stride[1];
    for (int64_t j = 0, page = p_.sink / page_size, slot = p_.sink % page_size; j < n; slot = 0) {
      const float* norms = at<float>(p_.key_norms, pages[page++], slot, h);
      const int64_t run = std::min(page_size - slot, n - j);
      if (j + run + kPagesAhead * page_size <= n) {
        const float* later = at<float>(p_.key_norms, pages[page + kPagesAhead - 1], 0, h);
        for (int64_t t = 0; t < std::min<int64_t>(page_size * step, 64); t += 16)
          __builtin_prefetch(later + t);
      }
      if (step == 1) std::copy_n(norms, run, z + j);
      for (int64_t t = 0; step != 1 && t < run; ++t) z[j + t] = norms[t * step];
      j += run;
    }
    const int64_t first = scratch_start(p_.step, rows_[i]) + p_.sink;
    simd_.fuse(p_, at<float>(p_.scores, rows_[i], h, first), prior_ + i * stride_, n, z, scratch);
  }

  void choose(int64_t i, int64_t h, const float* z, float* scratch) const {
    const int32_t end = p_.sink + size(i);
    auto* blocks = reinterpret_cast<int32_t*>(scratch + 2 * stride_);
    const int32_t count = top_blocks(simd_, z, p_.sink, end, p_.block_size,
                                     p_.budget / p_.block_size, blocks, scratch);
    const int64_t slot = slot_of(p_.step.slots, rows_[i]);
    int32_t* const indices = at<int32_t>(p_.indices, slot, h);
    int32_t* next = indices + std::min(p_.sink, seq_len(i));
    std::iota(indices, next, 0);
    for (int32_t c = 0; c < count; ++c) {
      const int32_t from = blocks[c] * p_.block_size, to = std::min(from + p_.block_size, end);
      for (int32_t j = std::max(from, p_.sink); j < to; ++j) *next++ = j;
    }
    std::fill(next, indices + p_.indices.shape[2], -1);
    if (present(p_.counts)) *at<int32_t>(p_.counts, slot, h) = static_cast<int32_t>(next - indices);
  }

  const Kernels& simd_ = kernels();
  const sfi_context& context_;
  const Args<sfi_select_params>& p_;
  const int64_t batch_, heads_, wave_, stride_;
  int64_t* const rows_;
  float *const prior_, *const z_, *const scratch_;
};

int64_t topk_scratch(const sfi_topk_params& p) { return 2 * (p.scores.shape[2] + kSlack); }

}  // namespace

void check(const sfi_select_params& p) {
  for (int64_t b = 0; b < p.seq_lens.shape[0]; ++b) {
    if (!enabled(p.rows, b)) continue;
    const int32_t length = checked_seq_len(p.key_norms, p.block_table, p.seq_lens, b);
    check_pages(p.key_norms, p.block_table, b, 0, length);
  }
}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_select_params>& params) {
  Arena arena;
  Select(context, params, arena);
  return arena.bytes();
}

void run(const sfi_context& context, const Args<sfi_select_params>& params) {
  Arena arena(context);
  Select(context, params, arena).run();
}

void check(const sfi_topk_params& p) {
  for (int64_t b = 0; b < p.seq_lens.shape[0]; ++b) {
    checked_length("seq_lens", p.seq_lens, b, "scores' length", p.scores.shape[2]);
  }
}

size_t workspace_bytes(const sfi_context& context, const Args<sfi_topk_params>& p) {
  Arena arena;
  arena.take<float>(thread_count(context) * topk_scratch(p));
  return arena.bytes();
}

void run(const sfi_context& context, const Args<sfi_topk_params>& p) {
  const Kernels& simd = kernels();
  const int64_t batch = p.scores.shape[0], heads = p.scores.shape[1], tokens = p.scores.shape[2];
  float* scratch = Arena(context).take<float>(thread_count(context) * topk_scratch(p));
  const auto k = static_cast<int32_t>(p.blocks.shape[2]);
  for_each(context, batch * heads, batch * heads * tokens * 16, [&](int64_t i, int32_t worker) {
    const int64_t b = i / heads, h = i % heads;
    int32_t* blocks = at<int32_t>(p.blocks, b, h);
    const int32_t count =
        top_blocks(simd, at<float>(p.scores, b, h), 0, *at<int32_t>(p.seq_lens, b), p.block_size, k,
                   blocks, scratch + worker * topk_scratch(p));
    std::fill(blocks + count, blocks + k, -1);
  });
}

}  // namespace sfi::cpu
