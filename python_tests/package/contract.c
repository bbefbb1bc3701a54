/* What the header promises to C callers. Prints the defaults, and aborts on a broken promise. */
#include <assert.h>
#include <pthread.h>
#include <sfi/sfi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { N = 50000, K = 100, THREADS = 4 };

static sfi_tensor view(void* data, int32_t dtype, int32_t ndim, int64_t last) {
  sfi_tensor t = {data, dtype, ndim, {1, 1, 1, 1}, {1, 1, 1, 1}};
  t.shape[ndim - 1] = last;
  return t;
}

/* Each thread has its own results and its own error message. */
static void* work(void* arg) {
  const int id = *(int*)arg;
  float* scores = calloc(N, sizeof(float));
  int32_t length = N, best[K];
  for (int i = 0; i < K; ++i) scores[i * 400 + id] = 1;
  sfi_context context = {.struct_size = sizeof context};
  const sfi_topk_params p = {sizeof p, view(scores, SFI_FLOAT32, 3, N),
                             view(&length, SFI_INT32, 1, 1), view(best, SFI_INT32, 3, K), 1};
  assert(sfi_topk_workspace(&context, &p, &context.workspace_bytes) == SFI_OK);
  context.workspace = malloc(context.workspace_bytes);
  char own[32];
  sprintf(own, "is %d,", -1 - id);
  for (int round = 0; round < 200; ++round) {
    length = -1 - id;
    assert(sfi_topk(&context, &p) == SFI_INVALID_ARGUMENT);
    length = N;
    assert(sfi_topk(&context, &p) == SFI_OK);
    assert(strstr(sfi_last_error(), own));
    for (int i = 0; i < K; ++i) assert(best[i] == i * 400 + id);
  }
  free(context.workspace), free(scores);
  return NULL;
}

/* A step refuses what a forgetful caller would otherwise get wrong results from. */
static void check_layer_step(void) {
  static float q[16], new_k[16] = {1}, new_v[16] = {2};
  sfi_config config = {.struct_size = sizeof config};
  sfi_layer layer = {.struct_size = sizeof layer};
  const sfi_layer_shape shape = {.struct_size = sizeof shape,
                                 .dtype = SFI_FLOAT32,
                                 .kv_heads = 1,
                                 .head_dim = 16,
                                 .page_size = SFI_SKETCH_TOKENS,
                                 .pages = 1,
                                 .slots = 1};
  size_t bytes;
  assert(sfi_config_defaults(&config) == SFI_OK);
  assert(sfi_layer_layout(&config, &shape, NULL, &layer, &bytes) == SFI_OK && !layer.k.data);
  void* memory = calloc(bytes, 1);
  assert(sfi_layer_layout(&config, &shape, memory, &layer, &bytes) == SFI_OK);
  assert(layer.selection.shape[2] == 4 + 512 && layer.struct_size == sizeof layer);

  int32_t page = 0, length = 1;
  const sfi_plan plan = {.struct_size = sizeof plan,
                         .block_table = view(&page, SFI_INT32, 2, 1),
                         .seq_lens = view(&length, SFI_INT32, 1, 1)};
  sfi_layer_step_params step = {.struct_size = sizeof step,
                                .config = &config,
                                .plan = &plan,
                                .layer = &layer,
                                .phases = SFI_ALL_PHASES,
                                .k = view(new_k, SFI_FLOAT32, 4, 16),
                                .v = view(new_v, SFI_FLOAT32, 4, 16),
                                .q = view(q, SFI_FLOAT32, 4, 16),
                                .out = view(q, SFI_FLOAT32, 4, 16)};
  sfi_context context = {.struct_size = sizeof context};
#define REFUSES(cause) \
  assert(sfi_layer_step(&context, &step) == SFI_INVALID_ARGUMENT && strstr(sfi_last_error(), cause))
  REFUSES("scale is 0");
  step.scale = 1;
  REFUSES("the workspace has 0 bytes");
  assert(sfi_layer_step_workspace(&context, &step, &context.workspace_bytes) == SFI_OK);
  context.workspace = memory;
  REFUSES("the workspace is written to, but it overlaps");
  context.workspace = malloc(context.workspace_bytes);
  step.out.data = layer.v.data;
  REFUSES("out is written to, but it overlaps v_cache");
  step.out.data = q, step.phases = 0;
  REFUSES("phases is 0");
  step.phases = SFI_ALL_PHASES, step.layer = NULL;
  REFUSES("layer is NULL");
  assert(*(float*)layer.k.data == 0);
  step.layer = &layer;
  assert(sfi_layer_step(&context, &step) == SFI_OK && *(float*)layer.k.data == 1 && q[0] == 2);
  free(context.workspace), free(memory);
}

/* An engine that has stored its own tokens gets the norms of the last ones, and of no others. */
static void check_key_norms(void) {
  static float k[3][16] = {{1}, {3, 4}, {0, 0, 2}};
  float norms[3] = {-1, -1, -1};
  int32_t table[3] = {0, 2, 1}, length = 3;
  sfi_key_norms_params p = {.struct_size = sizeof p,
                            .cache = {.k = {k, SFI_FLOAT32, 4, {3, 1, 1, 16}, {16, 16, 16, 1}},
                                      .block_table = view(table, SFI_INT32, 2, 3),
                                      .seq_lens = view(&length, SFI_INT32, 1, 1)},
                            .key_norms = {norms, SFI_FLOAT32, 3, {3, 1, 1}, {1, 1, 1}},
                            .last = 2};
  sfi_context context = {.struct_size = sizeof context};
  table[2] = 3;
  assert(sfi_key_norms(&context, &p) == SFI_INVALID_ARGUMENT && norms[2] == -1);
  table[2] = 1;
  assert(sfi_key_norms(&context, &p) == SFI_OK && norms[0] == -1 && norms[1] == 5 && norms[2] == 2);
  context.backend = SFI_CUDA;
  assert(sfi_key_norms(&context, &p) == SFI_UNSUPPORTED);
}

int main(void) {
  assert(sfi_version() == SFI_VERSION);

  /* A struct of another size comes from another header. */
  const sfi_context context = {.struct_size = sizeof context};
#define CHECKS_SIZE(op, type)                                                                 \
  for (int off = -8; off <= 8; off += 8) {                                                    \
    assert(op(&context, &(type){.struct_size = sizeof(type) + off}) == SFI_INVALID_ARGUMENT); \
    assert(!strstr(sfi_last_error(), "struct_size") == !off);                                 \
  }
  CHECKS_SIZE(sfi_decode, sfi_decode_params);
  CHECKS_SIZE(sfi_select, sfi_select_params);
  CHECKS_SIZE(sfi_topk, sfi_topk_params);
  CHECKS_SIZE(sfi_pack, sfi_pack_params);
  CHECKS_SIZE(sfi_append, sfi_append_params);
  CHECKS_SIZE(sfi_scout, sfi_scout_params);
  CHECKS_SIZE(sfi_schedule, sfi_schedule_params);
  CHECKS_SIZE(sfi_layer_step, sfi_layer_step_params);
  CHECKS_SIZE(sfi_sketch_keys, sfi_sketch_params);
  CHECKS_SIZE(sfi_prefill, sfi_prefill_params);
  CHECKS_SIZE(sfi_key_norms, sfi_key_norms_params);
  check_layer_step();
  check_key_norms();

  assert(sfi_decode(NULL, NULL) == SFI_INVALID_ARGUMENT &&
         sfi_select_defaults(NULL) == SFI_INVALID_ARGUMENT);

  pthread_t threads[THREADS];
  int ids[THREADS];
  for (int i = 0; i < THREADS; ++i)
    ids[i] = i, assert(!pthread_create(threads + i, NULL, work, ids + i));
  for (int i = 0; i < THREADS; ++i) pthread_join(threads[i], NULL);

  sfi_schedule_params schedule = {.struct_size = sizeof schedule};
  assert(sfi_schedule_defaults(&schedule) == SFI_OK);
  sfi_select_params select = {.struct_size = sizeof select};
  assert(sfi_select_defaults(&select) == SFI_OK);
#define SHOW(of, field) printf(#field " %g\n", (double)of.field)
  SHOW(schedule, sink), SHOW(schedule, recent), SHOW(schedule, budget);
  SHOW(schedule, min_fast_steps), SHOW(schedule, max_fast_steps);
  SHOW(select, sink), SHOW(select, recent), SHOW(select, block_size), SHOW(select, radius);
  SHOW(select, gamma), SHOW(select, beta), SHOW(select, power), SHOW(select, eta);
  SHOW(select, lambda_clip), SHOW(select, alpha_soft), SHOW(select, alpha_cross);
  SHOW(select, temperature), SHOW(select, eps);
  sfi_config config = {.struct_size = sizeof config};
  assert(sfi_config_defaults(&config) == SFI_OK);
  SHOW(config, sink), SHOW(config, recent), SHOW(config, budget), SHOW(config, scouted);
  SHOW(config, pack), SHOW(config, block_size), SHOW(config, radius), SHOW(config, alpha);
  SHOW(config, gamma), SHOW(config, beta), SHOW(config, power), SHOW(config, eta);
  SHOW(config, lambda_clip), SHOW(config, alpha_soft), SHOW(config, alpha_cross);
  SHOW(config, temperature), SHOW(config, eps);
  SHOW(config, fine_sketch), SHOW(config, estimate_unread);
  printf("selected %d\nalpha %g\n", select.budget, SFI_DEFAULT_ALPHA);
  return 0;
}
