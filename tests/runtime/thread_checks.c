/* What a host program may do around a run of the sample program: fork, crash, interrupt it, or
   change the floating-point mode. The argument is its .ingot file. */
#define _GNU_SOURCE
#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

#define CHECK(condition)                                      \
  do {                                                        \
    if (!(condition)) {                                       \
      fprintf(stderr, "line %d: %s\n", __LINE__, #condition); \
      _exit(1);                                               \
    }                                                         \
  } while (0)

enum { FORWARD, ROWS = 6000, CAUGHT = 42 };

static model_model *model;
static float x[ROWS * 4], y[ROWS * 4];
static ingot_error error;

static model_session *new_session(int threads) {
  model_session *session;
  CHECK(!model_session_create(model, threads, &session, NULL));
  return session;
}

static ingot_status run(model_session *session) {
  ingot_tensor input = {x, INGOT_FLOAT32, 2, {ROWS, 4}}, output = {y, INGOT_FLOAT32, 2, {ROWS, 4}};
  return model_run(session, FORWARD, &input, 1, &output, 1, &error);
}

static int status_of_child(void (*body)(void *), void *argument) {
  pid_t child = fork();
  if (!child) {
    alarm(60);
    body(argument);
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status));
  return WEXITSTATUS(status);
}

static void run_and_destroy(void *session) {
  y[7] = 0;
  CHECK(!run(session) && !run(session) && y[7] == 1);
  model_session_destroy(session);
}

static void check_fork(void) {
  model_session *session = new_session(3);
  CHECK(!run(session) && !status_of_child(run_and_destroy, session));
  usleep(50000); /* The workers fall asleep. */
  CHECK(!status_of_child(run_and_destroy, session));
  run_and_destroy(session);
}

static void on_fault(int signal) { (void)signal, _exit(CAUGHT); }

static void crash_on_worker(void *nowhere, int index) {
  if (index) *(volatile int *)nowhere = 0;
  for (;;) pause();
}

static void crash(void *unused) {
  void *pool;
  signal(SIGSEGV, on_fault);
  CHECK(!model_pool_create(2, &pool, NULL));
  model_pool_run(pool, 2, crash_on_worker, unused);
}

typedef struct {
  ingot_task *task;
  void *argument;
} job;

static void *take_all(void *given) {
  job *work = given;
  fesetround(FE_TONEAREST);
  work->task(work->argument, 0); /* The first to come takes every chunk. */
  CHECK(fegetround() == FE_TONEAREST);
  return NULL;
}

static void on_another_thread(void *context, int count, ingot_task *task, void *argument) {
  pthread_t thread;
  CHECK(!pthread_create(&thread, NULL, take_all, &(job){task, argument}));
  pthread_join(thread, context);
  while (--count) task(argument, count);
}

static void check_float_mode(void) {
  model_session *session = new_session(1);
  CHECK(!model_set_parallel_for(session, 2, on_another_thread, NULL, NULL));
  x[0] = 1e-10f;
  CHECK(!run(session) && y[0] == 1);
  fesetround(FE_UPWARD);
  CHECK(!run(session) && y[0] > 1);
  fesetround(FE_TONEAREST);
  model_session_destroy(session);
}

static int count_down(void *left) { return --*(int *)left < 0; }

static void check_interrupt(void) {
  model_session *session = new_session(2);
  int left = 3;
  CHECK(!model_set_interrupt(session, count_down, &left, NULL));
  CHECK(!run(session) && left == 1);
  CHECK(run(session) == INGOT_ERROR_RUN && !strcmp(error.message, "the run was interrupted"));
  CHECK(run(session) == INGOT_ERROR_STATE);
  CHECK(!model_set_interrupt(session, NULL, NULL, NULL) && !model_reset(session, NULL));
  CHECK(!run(session));
  CHECK(model_set_interrupt(NULL, NULL, NULL, NULL) == INGOT_ERROR_USAGE);
  model_session_destroy(session);
}

int main(int argc, char **argv) {
  CHECK(argc >= 2 && !model_open(argv[1], &model, NULL));
  check_float_mode();
  check_interrupt();
  if (argc == 2) { /* QEMU cannot fork a process with threads. */
    check_fork();
    CHECK(status_of_child(crash, NULL) == CAUGHT);
  }
  puts("passed");
  return 0;
}
