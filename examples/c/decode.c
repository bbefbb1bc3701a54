/* Decodes two sequences through one layer, with slow and fast steps.
 *
 * Keys and values are random. Each query is aimed at one earlier key, another at every step, as a
 * model's is when it copies from its prompt. So the right output is that token's value, and a fast
 * step gets it only if the scout finds the token. Pass `fp8` for an fp8 cache, or any other
 * argument to turn the scout off.
 */
#include <math.h>
#include <sfi/sfi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCH = 2, HEADS = 2, DIM = 64, PROMPT = 4000, STEPS = 96, ROW_PAGES = 32 };

static float k[BATCH][PROMPT + STEPS][HEADS][DIM], v[BATCH][PROMPT + STEPS][HEADS][DIM];
static float q[BATCH][HEADS][DIM], out[BATCH][HEADS][DIM];
static int32_t table[BATCH][ROW_PAGES], lens[BATCH], tokens[BATCH], fast_left[BATCH], window[BATCH];
static char slow[BATCH], fast[BATCH], boundaries[2];
static int64_t counters[SFI_COUNTERS];
static sfi_context context = {.struct_size = sizeof context, .backend = SFI_CPU};

static void check(sfi_status status) {
  if (status != SFI_OK) fprintf(stderr, "%s\n", sfi_last_error()), exit(2);
}

static sfi_tensor vector(void* data, sfi_dtype dtype, int64_t length) {
  return (sfi_tensor){data, dtype, 1, {length}, {1}};
}

/* A view of [BATCH, n, HEADS, DIM], whose rows lie `row` tokens apart. */
static sfi_tensor heads(void* data, int64_t n, int64_t row) {
  return (sfi_tensor){
      data, SFI_FLOAT32, 4, {BATCH, n, HEADS, DIM}, {row * HEADS * DIM, HEADS * DIM, DIM, 1}};
}

/* An engine would size the workspace once, for its largest step. */
static void run_layer(const sfi_layer_step_params* step) {
  check(sfi_layer_step_workspace(&context, step, &context.workspace_bytes));
  context.workspace = realloc(context.workspace, context.workspace_bytes);
  check(sfi_layer_step(&context, step));
}

int main(int argc, char** argv) {
  const int fp8 = argc > 1 && !strcmp(argv[1], "fp8");
  const float tolerance = fp8 ? 0.04f : 1e-3f;
  for (size_t i = 0; i < sizeof k / sizeof(float); ++i) {
    ((float*)k)[i] = 2.f * (float)rand() / (float)RAND_MAX - 1;
    ((float*)v)[i] = 2.f * (float)rand() / (float)RAND_MAX - 1;
  }
  for (int i = 0; i < BATCH * ROW_PAGES; ++i) table[i % BATCH][i / BATCH] = i;
  const char* vocabulary[] = {" word", ".\""};
  for (int i = 0; i < 2; ++i)
    boundaries[i] = (char)sfi_is_boundary(vocabulary[i], strlen(vocabulary[i]));

  /* The settings, and one layer's buffers for them. */
  sfi_config config = {.struct_size = sizeof config};
  check(sfi_config_defaults(&config));
  config.budget = 512, config.scouted = argc > 1 && !fp8 ? 0 : 384;
  const sfi_layer_shape shape = {.struct_size = sizeof shape,
                                 .dtype = SFI_FLOAT32,
                                 .kv_heads = HEADS,
                                 .head_dim = DIM,
                                 .page_size = SFI_SKETCH_TOKENS,
                                 .pages = BATCH * ROW_PAGES,
                                 .slots = BATCH,
                                 .fp8 = fp8};
  sfi_layer layer = {.struct_size = sizeof layer};
  size_t bytes;
  check(sfi_layer_layout(&config, &shape, NULL, &layer, &bytes));
  check(sfi_layer_layout(&config, &shape, malloc(bytes), &layer, &bytes));

  /* The schedule writes the plan that all layers read. */
  const sfi_plan plan = {.struct_size = sizeof plan,
                         .block_table = {table, SFI_INT32, 2, {BATCH, ROW_PAGES}, {ROW_PAGES, 1}},
                         .seq_lens = vector(lens, SFI_INT32, BATCH),
                         .slow = vector(slow, SFI_BOOL, BATCH),
                         .fast = vector(fast, SFI_BOOL, BATCH),
                         .recent_start = vector(window, SFI_INT32, BATCH),
                         .counters = vector(counters, SFI_INT64, SFI_COUNTERS)};
  sfi_schedule_params schedule = {.struct_size = sizeof schedule,
                                  .seq_lens = plan.seq_lens,
                                  .fast_left = vector(fast_left, SFI_INT32, BATCH),
                                  .tokens = vector(tokens, SFI_INT32, BATCH),
                                  .boundaries = vector(boundaries, SFI_BOOL, 2),
                                  .slow = plan.slow,
                                  .fast = plan.fast,
                                  .recent_start = plan.recent_start,
                                  .next_fast_left = vector(fast_left, SFI_INT32, BATCH)};
  check(sfi_schedule_defaults(&schedule));
  schedule.budget = config.budget;
  sfi_layer_step_params step = {
      .struct_size = sizeof step, .config = &config, .plan = &plan, .layer = &layer};

  /* Store the prompts. An engine attends to them with kernels of its own. */
  for (int b = 0; b < BATCH; ++b) lens[b] = PROMPT;
  step.phases = SFI_STORE;
  step.k = heads(k, PROMPT, PROMPT + STEPS), step.v = heads(v, PROMPT, PROMPT + STEPS);
  run_layer(&step);

  step.phases = SFI_ALL_PHASES;
  step.q = heads(q, 1, 1), step.out = heads(out, 1, 1), step.scale = 1 / sqrtf(DIM);
  int wrong = 0;
  for (int t = 0; t < STEPS; ++t) {
    const int wanted = rand() % PROMPT;
    for (int b = 0; b < BATCH; ++b) {
      lens[b] += 1, tokens[b] = t % (13 + 7 * b) == 0;
      for (int i = 0; i < HEADS * DIM; ++i)
        q[b][i / DIM][i % DIM] = 32 * k[b][wanted][i / DIM][i % DIM];
    }
    step.k = heads(k[0][PROMPT + t], 1, PROMPT + STEPS);
    step.v = heads(v[0][PROMPT + t], 1, PROMPT + STEPS);

    /* One step of the method: the schedule once, then each layer. */
    check(sfi_schedule(&context, &schedule));
    run_layer(&step);

    for (int b = 0; b < BATCH; ++b) {
      int right = 1;
      for (int i = 0; i < HEADS * DIM; ++i)
        right &= fabsf(out[b][i / DIM][i % DIM] - v[b][wanted][i / DIM][i % DIM]) < tolerance;
      wrong += !right;
    }
  }
  printf("%d slow steps, %d fast steps, %d wrong\n", (int)counters[SFI_SLOW_ROWS],
         (int)counters[SFI_FAST_ROWS], wrong);
  return wrong != 0;
}
