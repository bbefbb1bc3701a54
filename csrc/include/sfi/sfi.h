/* Slow-Fast Inference kernels: the C API.
 *
 * Every call takes a context, which says where to run, and a struct of strided views. Zero a
 * struct, set its `struct_size`, then fill what you need: a view left at zero is absent. No call
 * allocates, and one that fails has written nothing but workspace. Calls may run on several
 * threads at once if each has its own workspace.
 *
 * A decode step is sfi_schedule once, then sfi_layer_step for each layer. The single ops that a
 * layer's step is made of come first in this file, and can be called alone.
 *
 * Source that uses this header keeps working with later releases: a struct may gain fields at its
 * end, where zero keeps the old behaviour. A program must then be built again. The library's
 * SOVERSION changes with such a release, and a struct of another size is refused.
 *
 * On CUDA a call only enqueues kernels: it never synchronises, and can be captured in a graph that
 * stays valid as lengths, tables and flags change. Rows of q, out, K and V must be aligned to 16
 * bytes there. A bad length, page, slot or index is never followed. On the CPU it fails the call;
 * on CUDA the results that depend on it are NaN, and it sets a bit in the context's `fault`.
 */
#ifndef SFI_SFI_H_
#define SFI_SFI_H_

#include <stddef.h>
#include <stdint.h>

#define SFI_API __attribute__((visibility("default")))

#define SFI_VERSION_MAJOR 0
#define SFI_VERSION_MINOR 3
#define SFI_VERSION_PATCH 0
#define SFI_VERSION (SFI_VERSION_MAJOR * 10000 + SFI_VERSION_MINOR * 100 + SFI_VERSION_PATCH)

#define SFI_MAX_QUERIES 16       /* q_len */
#define SFI_MAX_HEAD_DIM 512     /* of K and of V, each a multiple of 16: pad others with zeros */
#define SFI_MAX_MLA_DIM 576      /* head_dim for MLA: latent + rope */
#define SFI_MAX_MLA_V_DIM 512    /* the latent */
#define SFI_MAX_TOKENS (1 << 30) /* max_pages * page_size, and every other count of tokens */

#ifdef __cplusplus
extern "C" {
#endif

/* The library's SFI_VERSION. */
SFI_API int32_t sfi_version(void);

typedef enum sfi_status {
  SFI_OK = 0,
  SFI_INVALID_ARGUMENT = 1, /* a shape, dtype, stride, setting, page, length or index is wrong */
  SFI_UNSUPPORTED = 2,      /* this build or this machine cannot do it */
  SFI_INTERNAL_ERROR = 3,
  SFI_DEVICE_ERROR = 4 /* the CUDA runtime refused */
} sfi_status;

/* Why the calling thread's last failed call failed. Valid until its next failure. */
SFI_API const char* sfi_last_error(void);

typedef enum sfi_dtype {
  SFI_FLOAT32 = 1,
  SFI_FLOAT16 = 2,
  SFI_BFLOAT16 = 3,
  SFI_INT32 = 4,
  SFI_BOOL = 5,       /* one byte */
  SFI_INT64 = 6,      /* for counters only */
  SFI_FLOAT8_E4M3 = 7 /* for a cache and its packed copy only */
} sfi_dtype;

/* A view of the caller's memory. Strides count elements; the last must be 1 unless noted. */
typedef struct sfi_tensor {
  void* data;
  int32_t dtype; /* an sfi_dtype */
  int32_t ndim;  /* 0: absent */
  int64_t shape[4];
  int64_t stride[4];
} sfi_tensor;

/* Runs task(arg, i) for each i in [0, count), in any order, and returns when all are done. */
typedef void (*sfi_parallel_for)(void* pool, int32_t count, void (*task)(void* arg, int32_t i),
                                 void* arg);

typedef enum sfi_backend { SFI_CPU = 0, SFI_CUDA = 1 } sfi_backend;

/* Whether this build has the back end's kernels. */
SFI_API int sfi_has_backend(int32_t backend);

typedef enum sfi_fault { SFI_FAULT_LENGTH = 1, SFI_FAULT_PAGE = 2, SFI_FAULT_INDEX = 4 } sfi_fault;

typedef struct sfi_context {
  size_t struct_size;
  int32_t backend; /* an sfi_backend: where all the call's memory is */
  void* workspace; /* scratch, as large as the call's *_workspace function asks */
  size_t workspace_bytes;

  /* CPU */
  sfi_parallel_for parallel_for; /* NULL: run on the calling thread */
  void* pool;
  int32_t threads; /* the largest `count` for parallel_for; results do not depend on it */

  /* CUDA */
  int32_t device; /* need not be the current one */
  void* stream;   /* a cudaStream_t */
  int32_t* fault; /* optional, on the device: kernels add sfi_fault bits, and never clear them */
} sfi_context;

/* A paged cache. Token j of row b is slot j % page_size of page block_table[b][j / page_size].
 *
 * For MLA, leave out `v`, and with it every other V of the call. A token's value is then the first
 * channels of its key, as many as `out` has, and is not read a second time. Otherwise V may have a
 * head_dim of its own, which every other V of the call and `out` then have too.
 *
 * An fp8 cache comes with `scales`, [pages, page_size, kv_heads, 2] fp32: a token's key is its e4m3
 * codes times the first, and its value is its codes times the second. MLA has only the first. The
 * call's q, k, v and out then share any one of the three other dtypes. sfi_append scales a row's
 * largest channel to 448, and writes zero in place of a subnormal code. A row that is not finite
 * gets a scale of NaN: kernels do not look for NaN among the codes. */
typedef struct sfi_cache {
  sfi_tensor k, v;        /* [pages, page_size, kv_heads, head_dim] fp32, fp16, bf16 or fp8 */
  sfi_tensor block_table; /* [batch, max_pages] int32; entries past a row's length are not read */
  sfi_tensor seq_lens;    /* [batch] int32 */
} sfi_cache;

/* Whether a token with this text ends a sentence: it holds a newline, or ends in a semicolon or one
 * of Unicode's Sentence_Terminal characters, with only closing quotes, brackets, asterisks and
 * spaces after it. */
SFI_API int sfi_is_boundary(const char* utf8, size_t bytes);

/* Which rows take a slow step and which a fast one. The others read all their tokens, of which
 * they have at most sink + budget + recent. Needs no workspace. */
typedef struct sfi_schedule_params {
  size_t struct_size;
  sfi_tensor seq_lens; /* [batch] int32, with this step's tokens */
  /* [batch] int32: the fast steps that each row's selection can still serve. Give 0 for a new row,
   * and whenever its selection is lost. */
  sfi_tensor fast_left;
  /* Optional [batch] int32: the token that each row consumes. Leave it out at a prompt's end, where
   * every long row is slow. */
  sfi_tensor tokens;
  sfi_tensor boundaries; /* with it: [vocabulary] bool; a token outside is no boundary */
  sfi_tensor counts;     /* optional [batch] int32: a row with 0 has no token, and takes no step */

  sfi_tensor slow, fast;     /* out [batch] bool */
  sfi_tensor recent_start;   /* out [batch] int32; 0 for a row that reads all its tokens */
  sfi_tensor next_fast_left; /* out [batch] int32; may be `fast_left` */

  int32_t sink, recent, budget; /* `budget` counts the selected and the scouted tokens */
  /* A step is slow at a boundary after the first number of fast steps, and always after the second.
   */
  int32_t min_fast_steps, max_fast_steps;
} sfi_schedule_params;

/* Writes the default settings, and leaves the rest. */
SFI_API sfi_status sfi_schedule_defaults(sfi_schedule_params*);
SFI_API sfi_status sfi_schedule(const sfi_context*, const sfi_schedule_params*);

#define SFI_DEFAULT_ALPHA 0.5f

/* Attention of each row's last q_len tokens, causal among themselves.
 *
 * A row reads all its tokens if `recent_start` is absent or its `slow` flag is set. Otherwise it
 * reads three lists, which must not share tokens: the packed ones, `indices` below recent_start,
 * and [recent_start, seq_len). With a recent_start of 0 the last is everything, so the other two
 * are not read and may be stale. A query that sees no token gives out = 0 and lse = -inf.
 */
typedef struct sfi_decode_params {
  size_t struct_size;
  sfi_tensor q; /* [batch, q_len, q_heads, head_dim], in the cache's dtype unless that is fp8 */
  sfi_cache cache;
  sfi_tensor out; /* like q; for MLA, [batch, q_len, q_heads, v_dim] */
  sfi_tensor lse; /* [batch, q_heads, q_len] fp32: ln of the softmax denominator */
  float scale;
  float softcap;          /* if positive, logits become softcap * tanh(logit / softcap) */
  sfi_tensor sink_logits; /* optional [q_heads] fp32: one more term in each denominator */

  sfi_tensor recent_start;       /* optional [batch] int32 */
  sfi_tensor slow;               /* optional [batch] bool */
  sfi_tensor indices;            /* optional [batch, kv_heads, n] int32, ascending, then -1 */
  sfi_tensor k_packed, v_packed; /* optional [batch, m, kv_heads, head_dim] */
  sfi_tensor packed_lens;        /* with them: [batch, kv_heads] int32 */

  /* Optional [batch, kv_heads, max_pages * page_size] fp32: the evidence of each row that reads all
   * its tokens. It sums to 1 over J = [sink, seq_len - recent) and is 0 elsewhere. The other rows
   * are left as they are. */
  sfi_tensor scores;
  int32_t sink, recent; /* recent >= q_len */
  float alpha;          /* the power mean's exponent, in [0.1, 1] */

  sfi_tensor scales;        /* for an fp8 cache, as sfi_cache describes them */
  sfi_tensor packed_scales; /* for its packed copy: [batch, m, kv_heads, 2] fp32, or 1 for MLA */
} sfi_decode_params;

SFI_API sfi_status sfi_decode_workspace(const sfi_context*, const sfi_decode_params*, size_t*);
SFI_API sfi_status sfi_decode(const sfi_context*, const sfi_decode_params*);

/* The Selector, from evidence to token positions. docs/method.md defines the settings. */
typedef struct sfi_select_params {
  size_t struct_size;
  sfi_tensor scores;    /* as sfi_decode writes them */
  sfi_tensor key_norms; /* [pages, page_size, kv_heads] fp32, any strides, from sfi_append */
  sfi_tensor block_table, seq_lens;
  sfi_tensor rows;    /* optional [batch] bool: the other rows are left as they are */
  sfi_tensor indices; /* out [batch, kv_heads, sink + budget] int32: ascending, then -1 */
  sfi_tensor counts;  /* optional out [batch, kv_heads] int32: how many are not -1 */
  int32_t sink, recent, budget, block_size, radius;
  float gamma, beta, power, eta, lambda_clip, alpha_soft, alpha_cross, temperature, eps;
} sfi_select_params;

/* Writes the default settings, and leaves the rest. Its `budget` is a quarter of the schedule's:
 * give the scout the other three. */
SFI_API sfi_status sfi_select_defaults(sfi_select_params*);
SFI_API sfi_status sfi_select_workspace(const sfi_context*, const sfi_select_params*, size_t*);
SFI_API sfi_status sfi_select(const sfi_context*, const sfi_select_params*);

/* The k aligned blocks with the largest summed score below seq_len. Ties go to the lower block,
 * and NaN ranks lowest. */
typedef struct sfi_topk_params {
  size_t struct_size;
  sfi_tensor scores;   /* [batch, heads, tokens] fp32 */
  sfi_tensor seq_lens; /* [batch] int32 */
  sfi_tensor blocks;   /* out [batch, heads, k] int32: ascending, then -1 */
  int32_t block_size;
} sfi_topk_params;

SFI_API sfi_status sfi_topk_workspace(const sfi_context*, const sfi_topk_params*, size_t*);
SFI_API sfi_status sfi_topk(const sfi_context*, const sfi_topk_params*);

/* Copies the tokens that `indices` names to the front of a compact buffer. Needs no workspace. */
typedef struct sfi_pack_params {
  size_t struct_size;
  sfi_cache cache;
  sfi_tensor indices;               /* [batch, kv_heads, n] int32, ascending, then -1 */
  sfi_tensor rows;                  /* optional [batch] bool: the other rows are left as they are */
  sfi_tensor k_packed, v_packed;    /* out [batch, n, kv_heads, head_dim] */
  sfi_tensor packed_lens;           /* out [batch, kv_heads] int32 */
  sfi_tensor scales, packed_scales; /* for an fp8 cache; the second is written */
} sfi_pack_params;

SFI_API sfi_status sfi_pack(const sfi_context*, const sfi_pack_params*);

/* Writes each row's last tokens: seq_lens already counts them. Needs no workspace. */
typedef struct sfi_append_params {
  size_t struct_size;
  sfi_tensor k, v; /* [batch, n, kv_heads, head_dim] */
  /* Optional [batch] int32: only the last counts[b] of the n are tokens, the rest is left padding.
   * Without it, a row has min(n, seq_len) tokens. */
  sfi_tensor counts;
  sfi_cache cache;
  sfi_tensor key_norms; /* optional out [pages, page_size, kv_heads] fp32, any strides */
  sfi_tensor scales;    /* out, for an fp8 cache */
} sfi_append_params;

SFI_API sfi_status sfi_append(const sfi_context*, const sfi_append_params*);

/* The key norms that sfi_append would have written, for an engine that stores tokens by itself.
 * With sfi_sketch_keys, it makes up for SFI_STORE. It runs on the CPU only, needs no workspace, and
 * reads no V. The cache must not be fp8. */
typedef struct sfi_key_norms_params {
  size_t struct_size;
  sfi_cache cache;
  sfi_tensor key_norms; /* out [pages, page_size, kv_heads] fp32, any strides */
  int32_t last;         /* how many of each row's last tokens; SFI_MAX_TOKENS takes whole rows */
} sfi_key_norms_params;

SFI_API sfi_status sfi_key_norms(const sfi_context*, const sfi_key_norms_params*);

/* Dense attention for any number of a prompt's tokens, on the CPU only. It stores nothing.
 *
 * Query t of a row sees the row's tokens in `cache`, and the first seen[t] tokens of k and v. One
 * that sees nothing gives zeros. Heads may have any size, and the cache may have more channels than
 * k and v. `out` must not overlap another tensor. */
typedef struct sfi_prefill_params {
  size_t struct_size;
  sfi_tensor q;      /* [batch, n, q_heads, head_dim] */
  sfi_tensor k, v;   /* [batch, m, kv_heads, head_dim]; for MLA, `v` is a view of `k` */
  sfi_tensor seen;   /* [n] int32, each from 0 to m; causal attention has 1, 2, ..., n */
  sfi_cache cache;   /* optional: the earlier tokens; its seq_lens do not count k and v */
  sfi_tensor scales; /* for an fp8 cache */
  sfi_tensor out;    /* like q, with the channels of v */
  float scale;
  float softcap; /* this and the next are as in sfi_decode_params */
  sfi_tensor sink_logits;
} sfi_prefill_params;

SFI_API sfi_status sfi_prefill_workspace(const sfi_context*, const sfi_prefill_params*, size_t*);
SFI_API sfi_status sfi_prefill(const sfi_context*, const sfi_prefill_params*);

/* The sketch of the keys: one record for each group of SFI_SKETCH_TOKENS tokens and KV head.
 *
 * A record guesses key t as mean + gain[t] * sign[t] * deviation. It holds, in this order:
 *   uint32 [head_dim]           the mean as bf16 in the high half, the deviation in the low
 *   uint8  [head_dim / 8][128]  bit i of row r: whether channel 8 r + i is above its mean
 *   uint8  [128]                the gains, in sixteenths
 *
 * A fine record gives a second bit to the SFI_FINE_CHANNELS channels of largest deviation. It is
 * the record of a head with that many more channels, each of which describes what is left of one
 * such channel after its first bit, and holds that channel's number in place of a mean.
 */
#define SFI_SKETCH_TOKENS 128
#define SFI_FINE_CHANNELS 16
#define SFI_SKETCH_WORDS(head_dim) (5 * (head_dim) + 32)

typedef struct sfi_sketch {
  /* [records, kv_heads, words] int32. The words are SFI_SKETCH_WORDS(head_dim), or for fine records
   * SFI_SKETCH_WORDS(head_dim + SFI_FINE_CHANNELS). */
  sfi_tensor records;
  /* [batch, max_groups] int32: each group's record, for max_pages * page_size tokens at least.
   * With pages of SFI_SKETCH_TOKENS tokens, the block table serves. */
  sfi_tensor table;
} sfi_sketch;

/* Builds the records of the groups that hold each row's `last` tokens. Call it after sfi_append.
 * Needs no workspace, and reads no V. */
typedef struct sfi_sketch_params {
  size_t struct_size;
  sfi_cache cache;
  sfi_sketch sketch; /* its records are written */
  int32_t last;      /* from 1; SFI_MAX_TOKENS builds whole rows */
  int32_t recent;    /* an incomplete group of at most this many tokens is left out */
  sfi_tensor scales; /* for an fp8 cache; it may have only the keys' */
} sfi_sketch_params;

SFI_API sfi_status sfi_sketch_keys(const sfi_context*, const sfi_sketch_params*);

/* The scout: the tokens below recent_start that the sketch finds best for one query token.
 *
 * A token's score is its largest `guessed logit - anchor` among the KV head's queries. An anchor is
 * the query's exact log-sum-exp over the row's first 4 and last 28 tokens. Each back end rounds its
 * guesses in its own way, so near-ties may fall differently. Reads no V. */
typedef struct sfi_scout_params {
  size_t struct_size;
  sfi_tensor q; /* [batch, 1, q_heads, head_dim], in the cache's dtype unless that is fp8 */
  sfi_cache cache;
  sfi_sketch sketch;
  float scale;
  sfi_tensor sink_logits;  /* optional [q_heads] fp32: one more term in each anchor */
  sfi_tensor recent_start; /* [batch] int32 */
  sfi_tensor rows;         /* optional [batch] bool: the other rows get empty lists */
  sfi_tensor selected;     /* optional [batch, kv_heads, m] int32, ascending, then -1: in view */
  /* Zero: `indices` gets the best n tokens that are not selected. Otherwise it gets the selected
   * ones below recent_start and the best n - m others, for a cache that is not packed. */
  int32_t keep_selected;
  sfi_tensor indices; /* out [batch, kv_heads, n] int32: ascending, then -1 */
  sfi_tensor scales;  /* for an fp8 cache; it may have only the keys' */
} sfi_scout_params;

SFI_API sfi_status sfi_scout_workspace(const sfi_context*, const sfi_scout_params*, size_t*);
SFI_API sfi_status sfi_scout(const sfi_context*, const sfi_scout_params*);

/* The method's settings, as docs/method.md defines them. `sink`, `recent` and `budget` must be the
 * schedule's. */
typedef struct sfi_config {
  size_t struct_size;
  int32_t sink, recent;
  int32_t budget;  /* 0 is dense mode, in which the other settings are not read */
  int32_t scouted; /* the part of the budget that the scout picks; a slow step selects the rest */
  int32_t pack;    /* nonzero: fast steps read the selection from a compact copy */
  /* These two apply only with a scout. Nonzero: the sketch has fine records; and fast steps attend
   * to one more key, which stands for all the tokens that they do not read. */
  int32_t fine_sketch, estimate_unread;
  int32_t block_size, radius;
  float alpha, gamma, beta, power, eta, lambda_clip, alpha_soft, alpha_cross, temperature, eps;
} sfi_config;

/* Writes the default settings, which go with those of sfi_schedule_defaults. */
SFI_API sfi_status sfi_config_defaults(sfi_config*);

#define SFI_EXACT_KEYS 64

/* One layer's buffers. None needs initialising. Views may interleave, but not share an element.
 *
 * The first four and `scales` belong to tokens, and go wherever an engine shares or copies those;
 * with pages of SFI_SKETCH_TOKENS, each page has one record of the sketch. The others belong to
 * slots: a slot holds one sequence's selection from a slow step to the next. */
typedef struct sfi_layer {
  size_t struct_size;
  sfi_tensor k, v;      /* as in sfi_cache; for MLA, leave out `v` and `v_packed` */
  sfi_tensor key_norms; /* [pages, page_size, kv_heads] fp32, any strides; optional in dense mode */
  /* The `records` of sfi_sketch. A step without a schedule may leave them out, and then does not
   * keep them up to date: sfi_sketch_keys catches up. */
  sfi_tensor sketch;

  sfi_tensor selection;          /* [slots, kv_heads, n] int32, where n = sink + budget - scouted */
  sfi_tensor selection_lens;     /* [slots, kv_heads] int32 */
  sfi_tensor k_packed, v_packed; /* with `pack`: [slots, n, kv_heads, head_dim] */
  /* With `estimate_unread`: [slots, kv_heads, 3 + head_dim, head_dim] fp32, or 2 rows for MLA. It
   * holds the values' mean, the keys' root mean square, the values' standard deviation, and the
   * covariance of each key channel with the values. Its rows are as long as the wider of K and V.
   * It may also be bf16, which halves what a slot without `pack` takes. */
  sfi_tensor value_fit;
  sfi_tensor scales, packed_scales; /* for fp8, beside K and V and beside their packed copy */
  /* Optional, for fp8: [slots, SFI_EXACT_KEYS, kv_heads, head_dim] in the dtype of `k`, a ring of
   * the latest keys as they were given. Attention uses them for a row's last SFI_EXACT_KEYS / 2
   * tokens, whose rounding costs the most. An entry counts only if the cached key is within its
   * rounding of it, so a stale one does no harm. It may have more slots than the selection, for
   * rows that are neither slow nor fast. */
  sfi_tensor exact_keys;
} sfi_layer;

typedef struct sfi_layer_shape {
  size_t struct_size;
  int32_t dtype; /* of the model's K and V */
  int32_t kv_heads, head_dim;
  int32_t mla; /* nonzero: there is no V */
  int32_t page_size, pages, slots;
  int32_t v_head_dim; /* 0: V is as wide as K */
  int32_t fp8;        /* nonzero: the cache holds K and V as fp8 */
} sfi_layer_shape;

/* Lays out the buffers that `config` needs, one after another in `memory`, and gives the bytes that
 * they take. Call it first with NULL for the size: the views then have their shapes and strides but
 * no data. `memory` is not touched, may be on any device, and must be aligned to 16 bytes.
 *
 * Unless page_size is a multiple of SFI_SKETCH_TOKENS, the sketch has one spare record for each
 * slot, since a sequence's last group is incomplete. */
SFI_API sfi_status sfi_layer_layout(const sfi_config*, const sfi_layer_shape*, void* memory,
                                    sfi_layer* layer, size_t* bytes);

/* What the kernels count. Each layer's step adds to them, for the rows that have a token. A
 * refresh that takes `q` but does not attend leaves out its own pass over K and V. */
typedef enum sfi_counter {
  SFI_SLOW_ROWS = 0,
  SFI_FAST_ROWS = 1,
  SFI_DENSE_ROWS = 2,
  SFI_BYTES_READ = 3,  /* of all the layer's buffers but the selection */
  SFI_DENSE_BYTES = 4, /* what dense attention would have read */
  SFI_COUNTERS = 5
} sfi_counter;

/* One step's rows, which all layers share. */
typedef struct sfi_plan {
  size_t struct_size;
  sfi_tensor block_table, seq_lens; /* as in sfi_cache; seq_lens counts this step's tokens */
  sfi_tensor counts;       /* optional, as in sfi_append_params; a row with 0 sits the step out */
  sfi_tensor sketch_table; /* as in sfi_sketch; optional with pages of SFI_SKETCH_TOKENS tokens */
  /* Optional [batch] int32: the slot of each row's selection; without it, row b has slot b. Only
   * slow and fast rows use theirs, and with `exact_keys` every row that has a token. No two of
   * those may have the same. */
  sfi_tensor slots;
  /* The schedule, as sfi_schedule writes it. Without it, every row reads all its tokens. */
  sfi_tensor slow, fast, recent_start;
  sfi_tensor counters; /* optional [SFI_COUNTERS] int64, which are added to */
  /* The workspace holds some numbers for each token of the slow and fast rows. By default every row
   * gets room for all of block_table's tokens. With scratch_starts, [batch] int32, those rows share
   * room for scratch_tokens: each begins at its entry, at or after the end of the one before. The
   * entries and scratch_tokens are multiples of SFI_SKETCH_TOKENS. It does not go with `scores`. */
  sfi_tensor scratch_starts;
  int32_t scratch_tokens;
} sfi_plan;

typedef enum sfi_phase {
  SFI_STORE = 1,   /* appends k and v, with their norms and their sketch */
  SFI_ATTEND = 2,  /* scouts for the fast rows, and writes every row's attention to `out` */
  SFI_REFRESH = 4, /* selects, packs and fits anew for the slow rows */
  SFI_ALL_PHASES = 7
} sfi_phase;

/* One layer's part of a step. Its phases run in the order above, and may be split among calls:
 *
 *   a decode step                      SFI_ALL_PHASES
 *   a prompt, whose attention is       SFI_STORE for each chunk; at its end SFI_REFRESH, with the
 *   sfi_prefill's or the engine's      last queries as `q` and a schedule that had no tokens
 *   a step in an engine that stores    sfi_key_norms and sfi_sketch_keys; then SFI_ATTEND |
 *   K and V by itself                  SFI_REFRESH
 *   a refresh on another stream        SFI_STORE | SFI_ATTEND with `scores`; then SFI_REFRESH with
 *                                      the same `scores` and no `q`
 *
 * Nothing that the call writes may share an element with another of its tensors or with the
 * workspace, except that `out` may be `q`. Rows may share pages, but none may read a token that
 * another row stores in the same call. A long row that sits the step out attends only to its recent
 * window. */
typedef struct sfi_layer_step_params {
  size_t struct_size;
  const sfi_config* config;
  const sfi_plan* plan;
  const sfi_layer* layer;
  int32_t phases; /* sfi_phase bits */

  sfi_tensor k, v; /* for SFI_STORE: [batch, n, kv_heads, head_dim] */
  sfi_tensor q;  /* [batch, q_len, q_heads, head_dim]; attention with a scout takes a q_len of 1 */
  float scale;   /* with `q`; it has no default, and zero is refused */
  float softcap; /* this and the next are as in sfi_decode_params */
  sfi_tensor sink_logits;
  sfi_tensor out; /* for SFI_ATTEND: like q; for MLA, [batch, q_len, q_heads, v_dim] */

  sfi_tensor lse;    /* optional out, as in sfi_decode_params; it includes the extra key */
  sfi_tensor scores; /* optional, as in sfi_decode_params: written with `q`, and read without */
  /* Optional out [batch, kv_heads, m] int32, ascending, then -1: the scout's picks for each fast
   * row. With `pack`, m is `scouted`. Without, the selection is among them, and m is sink + budget.
   */
  sfi_tensor picks;
} sfi_layer_step_params;

/* The size depends on shapes and phases, never on the data. */
SFI_API sfi_status sfi_layer_step_workspace(const sfi_context*, const sfi_layer_step_params*,
                                            size_t*);
SFI_API sfi_status sfi_layer_step(const sfi_context*, const sfi_layer_step_params*);

/* The CPU kernels' instruction sets that this machine has, fastest first; NULL past the last. */
SFI_API const char* sfi_cpu_available_isa(int32_t index);
/* The one in use: the fastest, or the one that the environment's SFI_CPU_ISA names. */
SFI_API sfi_status sfi_cpu_get_isa(const char** name);
/* Chooses one for the whole process. */
SFI_API sfi_status sfi_cpu_set_isa(const char* name);

#ifdef __cplusplus
}
#endif

#endif /* SFI_SFI_H_ */
