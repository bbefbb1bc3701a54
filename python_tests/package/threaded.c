/* The example, with its ops on four threads. scripts/sanitize runs it under ThreadSanitizer, which
 * cannot see into torch's OpenMP. */
#include <pthread.h>

#define main example
#include "../../examples/c/decode.c"
#undef main

enum { THREADS = 4 };
static int loops;

typedef struct {
  void (*task)(void*, int32_t);
  void* arg;
  int32_t i;
} Job;

static void* start(void* job) {
  const Job* own = job;
  own->task(own->arg, own->i);
  return NULL;
}

static void parallel_for(void* pool, int32_t count, void (*task)(void*, int32_t), void* arg) {
  pthread_t threads[THREADS];
  Job jobs[THREADS];
  (void)pool, ++loops;
  for (int32_t i = 0; i < count; ++i) {
    jobs[i] = (Job){task, arg, i};
    if (pthread_create(threads + i, NULL, start, jobs + i)) exit(2);
  }
  for (int32_t i = 0; i < count; ++i) pthread_join(threads[i], NULL);
}

int main(int argc, char** argv) {
  context.parallel_for = parallel_for, context.threads = THREADS;
  return example(argc, argv) || loops < 2 * STEPS;
}
