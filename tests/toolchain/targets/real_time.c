/* real_time FILE threads: eight threads run one model in sessions of their own, and must agree.
   real_time FILE counted: a run in a lent workspace makes no allocation and takes no lock.
   real_time FILE sealed:  nor a system call, for which the kernel would end the process.
   It is linked with --wrap, and the model takes int64 tokens and gives three outputs. */
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "model.h"

enum { THREADS = 8, ROUNDS = 20, MOST_TOKENS = 50, UNSUPPORTED = 77 };

static atomic_int requests;
#define COUNTED(result, name, parameters, arguments) \
  result __real_##name parameters;                   \
  result __wrap_##name parameters { return requests++, __real_##name arguments; }
COUNTED(void *, malloc, (size_t size), (size))
COUNTED(void *, calloc, (size_t count, size_t size), (count, size))
COUNTED(int, posix_memalign, (void **to, size_t alignment, size_t size), (to, alignment, size))
COUNTED(int, pthread_mutex_lock, (pthread_mutex_t *lock), (lock))

typedef struct {
  model_session *session;
  int64_t outputs[3][4 * MOST_TOKENS];
  int failed;
} stream;

static model_model *model;
static stream streams[THREADS];

/* The length changes with each call, so the sizes are bound anew. */
static void *run_stream(void *argument) {
  stream *own = argument;
  int64_t tokens[MOST_TOKENS];
  for (int round = 0; round < ROUNDS; round++) {
    for (int i = 0; i < MOST_TOKENS; i++) tokens[i] = (i * 7 + round) % 10;
    ingot_tensor input = {tokens, INGOT_INT64, 1, {2 + round * 13 % 49}}, outputs[3];
    own->failed |= model_output_shapes(own->session, 0, &input, 1, outputs, 3, NULL);
    for (int i = 0; i < 3; i++) outputs[i].data = own->outputs[i];
    own->failed |= model_run(own->session, 0, &input, 1, outputs, 3, NULL);
  }
  return NULL;
}

static int in_threads(void) {
  pthread_t threads[THREADS];
  int failed = 0;
  for (int i = 0; i < THREADS; i++)
    if (model_session_create(model, 1 + i % 2, &streams[i].session, NULL) ||
        pthread_create(&threads[i], NULL, run_stream, &streams[i]))
      return 1;
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  for (int i = 0; i < THREADS; i++) {
    failed |= streams[i].failed ||
              memcmp(streams[i].outputs, streams[0].outputs, sizeof streams[0].outputs);
    model_session_destroy(streams[i].session);
  }
  return failed;
}

int main(int argc, char **argv) {
  static char workspace[1 << 20] __attribute__((aligned(INGOT_ALIGNMENT)));
  if (argc != 3 || model_open(argv[1], &model, NULL)) return 1;
  if (!strcmp(argv[2], "threads")) return in_threads();
  if (model_session_create(model, 1, &streams[0].session, NULL) || !requests ||
      model_set_workspace(streams[0].session, workspace, sizeof workspace, NULL))
    return 1;
  if (!strcmp(argv[2], "sealed") && prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT)) return UNSUPPORTED;
  requests = 0;
  run_stream(&streams[0]);
  return syscall(SYS_exit, streams[0].failed || requests);
}
