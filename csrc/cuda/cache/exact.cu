// The ring of an fp8 cache's latest keys, and the corrections that attention takes from it. A block
// takes one KV head of one row, and eight lanes take a token.
#include "cuda/cache/rows.h"
#include "cuda/launch.h"

namespace sfi::cuda {

struct ExactKeys {
  using Params = CopyParams<Args<ExactParams>>;
  static constexpr const char* kName = "exact_keys";
  static constexpr int kThreads = kExactTokens * kRowLanes, kResident = 2;

  SFI_DEVICE static void run(const Params& p) {
    const auto heads = static_cast<int>(p.cache.k.shape[2]);
    const int b = hw::block() / heads, h = hw::block() % heads;
    const int32_t length = read<int32_t>(p.cache.seq_lens, b);
    const int32_t count = present(p.step.counts) ? read<int32_t>(p.step.counts, b) : length;
    const int32_t slot = checked_slot(p.step, p.exact_keys, b);
    if (count > 0 && slot < 0) report(p.fault, SFI_FAULT_PAGE);
    // The other kernels report a bad length.
    const bool is_good = count > 0 && slot >= 0 && p.fits(length);
    if (is_good && present(p.k)) store(p, b, h, slot, length, lesser(count, length));
    if (!present(p.q)) return;
    hw::sync_block();  // the new keys are in the ring

    const int32_t start = row_enabled(p.slow, b) ? 0 : read<int32_t>(p.recent_start, b);
    const int32_t tokens =
        is_good && within(start, length) ? lesser(length - start, kExactTokens) : 0;
    if (hw::thread() == 0) cuda::count(p.step, SFI_BYTES_READ, p.bytes_for(tokens));
    const int32_t back = kExactTokens - hw::thread() / kRowLanes;
    correct(p, b, h, slot, back <= tokens ? length - back : -1, count > 0 && slot < 0 ? kNan : 0);
  }

 private:
  SFI_DEVICE static void store(const Params& p, int b, int h, int32_t slot, int32_t length,
                               int32_t count) {
    const int64_t n = p.k.shape[1];
    const auto last = static_cast<int>(lesser<int64_t>(lesser(count, SFI_EXACT_KEYS), n));
    for (int back = hw::thread() / kRowLanes + 1; back <= last; back += kExactTokens) {
      uint4* to = at<uint4>(p.exact_keys, slot, (length - back) % SFI_EXACT_KEYS, h);
      for (int piece = lane() % kRowLanes; piece < pieces(p.k); piece += kRowLanes)
        hw::store(to + piece, hw::load(at<uint4>(p.k, b, n - back, h) + piece));
    }
  }

  // A token without a position, or whose entry is stale, gets `otherwise`.
  SFI_DEVICE static void correct(const Params& p, int b, int h, int32_t slot, int32_t position,
                                 float otherwise) {
    const auto dim = static_cast<int>(p.q.shape[3]), q_len = static_cast<int>(p.q.shape[1]);
    const auto queries = static_cast<int>(p.step.corrections.shape[2]);
    const char* codes = position < 0 ? nullptr : checked_key(p.cache, b, h, position);
    const float scale = codes ? checked_scale(p.scales, p.cache.block_table, b, h, position) : 0;
    const char* exact = at(p.exact_keys, slot, position % SFI_EXACT_KEYS, h);
    for (int first = 0; first < queries; first += 4) {
      float dots[4] = {};
      int32_t strays = !codes;
      for (int c = lane() % kRowLanes * 8; codes && c < dim; c += kRowLanes * 8) {
        float lost[8], held[8];
        load_eight(p.q.dtype, exact, c, lost), load_eight(SFI_FLOAT8_E4M3, codes, scale, c, held);
        SFI_UNROLL
        for (int i = 0; i < 8; ++i) {
          lost[i] -= held[i];
          strays += !(fabsf(lost[i]) <= fabsf(held[i]) * kRoundingShare + scale * kRoundingFloor);
        }
        SFI_UNROLL
        for (int r = 0; r < 4; ++r) {
          const int query = h * queries + lesser(first + r, queries - 1);
          float q[8];
          load_eight(p.q.dtype, at(p.q, b, query % q_len, query / q_len), c, q);
          SFI_UNROLL
          for (int i = 0; i < 8; ++i) dots[r] += q[i] * lost[i];
        }
      }
      strays = warp_sum<kRowLanes>(strays);
      SFI_UNROLL
      for (int r = 0; r < 4; ++r) {
        const float dot = warp_sum<kRowLanes>(dots[r]);
        if (first + r >= queries || lane() % kRowLanes) continue;
        hw::store(at<float>(p.step.corrections, b, h, first + r) + hw::thread() / kRowLanes,
                  strays ? otherwise : dot);
      }
    }
  }
};

void run(const sfi_context& context, const Args<ExactParams>& p) {
  const Scope scope(context, "sfi_cuda::exact_keys");
  launch<ExactKeys>(context, p.cache.seq_lens.shape[0] * p.cache.k.shape[2], 0, {p, context.fault});
}

}  // namespace sfi::cuda
