/* A program of release 0.1.0, which runs the method through the single ops. It must keep working.
 *
 * Keys and values are random. Each query is aimed at one earlier key, another at every step, as a
 * model's is when it copies from its prompt. So the right output is that token's value, and a fast
 * step gets it only if the scout finds the token. Pass any argument to turn the scout off.
 */
#include <math.h>
#include <sfi/sfi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 2, HEADS = 2, GROUP = 4, DIM = 64, PROMPT = 4000, STEPS = 96 };
enum { PAGE = SFI_SKETCH_TOKENS, ROW_PAGES = 32, PAGES = BATCH * ROW_PAGES };
enum { SINK = 4, SELECTED = 128, SCOUTED = 384, KEPT = SINK + SELECTED };

static float k[PAGES][PAGE][HEADS][DIM], v[PAGES][PAGE][HEADS][DIM], norms[PAGES][PAGE][HEADS];
static float new_k[BATCH][PROMPT][HEADS][DIM], new_v[BATCH][PROMPT][HEADS][DIM];
static float q[BATCH][HEADS * GROUP][DIM], out[BATCH][HEADS * GROUP][DIM];
static int32_t table[BATCH][ROW_PAGES], lens[BATCH], tokens[BATCH];
static char slow[BATCH], fast[BATCH];
static sfi_context context = {.struct_size = sizeof context, .backend = SFI_CPU};

static void check(sfi_status status) {
  if (status != SFI_OK) fprintf(stderr, "%s\n", sfi_last_error()), exit(2);
}

/* Runs an op with as much workspace as it asks for. */
#define RUN(op, params)                                                      \
  do {                                                                       \
    check(op##_workspace(&context, &params, &context.workspace_bytes));      \
    context.workspace = realloc(context.workspace, context.workspace_bytes); \
    check(op(&context, &params));                                            \
  } while (0)

/* A contiguous view. Sizes of 0 end the shape. Without `data` it gets zeroed memory. */
static sfi_tensor view(void* data, sfi_dtype dtype, int64_t a, int64_t b, int64_t c, int64_t d) {
  sfi_tensor t = {.data = data, .dtype = dtype, .shape = {a, b, c, d}};
  int64_t size = 1;
  while (t.ndim < 4 && t.shape[t.ndim]) ++t.ndim;
  for (int i = t.ndim - 1; i >= 0; --i) t.stride[i] = size, size *= t.shape[i];
  if (!data) t.data = calloc((size_t)size, 4);
  return t;
}

static void randomise(float* x, size_t count) {
  while (count--) *x++ = 2.f * (float)rand() / (float)RAND_MAX - 1;
}

int main(int argc, char** argv) {
  (void)argv;
  for (int i = 0; i < PAGES; ++i) table[i % BATCH][i / BATCH] = i * 37 % PAGES;
  const char* vocabulary[] = {" word", ".\""};
  char boundaries[2];
  for (int i = 0; i < 2; ++i)
    boundaries[i] = (char)sfi_is_boundary(vocabulary[i], strlen(vocabulary[i]));

  const sfi_cache cache = {
      view(k, SFI_FLOAT32, PAGES, PAGE, HEADS, DIM), view(v, SFI_FLOAT32, PAGES, PAGE, HEADS, DIM),
      view(table, SFI_INT32, BATCH, ROW_PAGES, 0, 0), view(lens, SFI_INT32, BATCH, 0, 0, 0)};
  const sfi_sketch sketch = {view(NULL, SFI_INT32, PAGES, HEADS, SFI_SKETCH_WORDS(DIM), 0),
                             cache.block_table};

  sfi_schedule_params schedule = {.struct_size = sizeof schedule};
  check(sfi_schedule_defaults(&schedule));
  schedule.budget = SELECTED + SCOUTED;
  schedule.seq_lens = cache.seq_lens;
  schedule.tokens = view(tokens, SFI_INT32, BATCH, 0, 0, 0);
  schedule.boundaries = view(boundaries, SFI_BOOL, 2, 0, 0, 0);
  schedule.fast_left = schedule.next_fast_left = view(NULL, SFI_INT32, BATCH, 0, 0, 0);
  schedule.slow = view(slow, SFI_BOOL, BATCH, 0, 0, 0);
  schedule.fast = view(fast, SFI_BOOL, BATCH, 0, 0, 0);
  schedule.recent_start = view(NULL, SFI_INT32, BATCH, 0, 0, 0);

  sfi_append_params append = {.struct_size = sizeof append,
                              .cache = cache,
                              .key_norms = view(norms, SFI_FLOAT32, PAGES, PAGE, HEADS, 0)};
  sfi_sketch_params build = {
      .struct_size = sizeof build, .cache = cache, .sketch = sketch, .recent = schedule.recent};

  sfi_select_params select = {.struct_size = sizeof select};
  check(sfi_select_defaults(&select));
  select.budget = SELECTED;
  select.scores = view(NULL, SFI_FLOAT32, BATCH, HEADS, ROW_PAGES * PAGE, 0);
  select.key_norms = append.key_norms;
  select.block_table = cache.block_table;
  select.seq_lens = cache.seq_lens;
  select.rows = schedule.slow;
  select.indices = view(NULL, SFI_INT32, BATCH, HEADS, KEPT, 0);

  const sfi_pack_params pack = {.struct_size = sizeof pack,
                                .cache = cache,
                                .indices = select.indices,
                                .rows = schedule.slow,
                                .k_packed = view(NULL, SFI_FLOAT32, BATCH, KEPT, HEADS, DIM),
                                .v_packed = view(NULL, SFI_FLOAT32, BATCH, KEPT, HEADS, DIM),
                                .packed_lens = view(NULL, SFI_INT32, BATCH, HEADS, 0, 0)};
  const sfi_scout_params scout = {.struct_size = sizeof scout,
                                  .q = view(q, SFI_FLOAT32, BATCH, 1, HEADS * GROUP, DIM),
                                  .cache = cache,
                                  .sketch = sketch,
                                  .scale = 1 / sqrtf(DIM),
                                  .recent_start = schedule.recent_start,
                                  .rows = schedule.fast,
                                  .selected = select.indices,
                                  .indices = view(NULL, SFI_INT32, BATCH, HEADS, SCOUTED, 0)};
  sfi_decode_params decode = {.struct_size = sizeof decode,
                              .q = scout.q,
                              .cache = cache,
                              .out = view(out, SFI_FLOAT32, BATCH, 1, HEADS * GROUP, DIM),
                              .lse = view(NULL, SFI_FLOAT32, BATCH, HEADS * GROUP, 1, 0),
                              .scale = scout.scale,
                              .recent_start = schedule.recent_start,
                              .slow = schedule.slow,
                              .k_packed = pack.k_packed,
                              .v_packed = pack.v_packed,
                              .packed_lens = pack.packed_lens,
                              .scores = select.scores,
                              .sink = select.sink,
                              .recent = select.recent,
                              .alpha = SFI_DEFAULT_ALPHA};
  if (argc == 1) decode.indices = scout.indices;

  int slow_steps = 0, fast_steps = 0, wrong = 0;
  for (int step = -1; step < STEPS; ++step) {
    /* Store the prompt, or one token. An engine attends to the prompt with kernels of its own. */
    const int n = build.last = step < 0 ? PROMPT : 1;
    randomise((float*)new_k, (size_t)BATCH * n * HEADS * DIM);
    randomise((float*)new_v, (size_t)BATCH * n * HEADS * DIM);
    append.k = view(new_k, SFI_FLOAT32, BATCH, n, HEADS, DIM);
    append.v = view(new_v, SFI_FLOAT32, BATCH, n, HEADS, DIM);
    for (int b = 0; b < BATCH; ++b) lens[b] += n, tokens[b] = step % (13 + 7 * b) == 0;
    check(sfi_append(&context, &append));
    check(sfi_sketch_keys(&context, &build));
    if (step < 0) continue;

    const int wanted = rand() % PROMPT, page = wanted / PAGE, slot = wanted % PAGE;
    for (int i = 0; i < BATCH * HEADS * GROUP * DIM; ++i) {
      const int b = i / (HEADS * GROUP * DIM), head = i / DIM % (HEADS * GROUP), c = i % DIM;
      q[b][head][c] = 32 * k[table[b][page]][slot][head / GROUP][c];
    }

    /* One step of the method: the schedule once, the other four for each layer. */
    check(sfi_schedule(&context, &schedule));
    RUN(sfi_scout, scout);
    RUN(sfi_decode, decode);
    RUN(sfi_select, select);
    check(sfi_pack(&context, &pack));

    for (int b = 0; b < BATCH; ++b) {
      int right = 1;
      for (int i = 0; i < HEADS * GROUP * DIM; ++i) {
        const int head = i / DIM, c = i % DIM;
        right &= fabsf(out[b][head][c] - v[table[b][page]][slot][head / GROUP][c]) < 1e-3f;
      }
      slow_steps += slow[b], fast_steps += fast[b], wrong += !right;
    }
  }
  printf("%d slow steps, %d fast steps, %d wrong\n", slow_steps, fast_steps, wrong);
  return wrong != 0;
}
