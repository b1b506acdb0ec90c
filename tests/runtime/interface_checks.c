/* Exercises the C interface on the sample program, which has state here. The argument is its
   .ingot file. Linked with --wrap, to count what a run asks of the system. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "model.h"

enum { FORWARD, LOOKUP, BUMP, TALLY, ROWS = 6000 };

#define CHECK(condition)                                         \
  do {                                                           \
    if (!(condition)) {                                          \
      fprintf(stderr, "line %d: %s\n", __LINE__, #condition);    \
      exit(1);                                                   \
    }                                                            \
  } while (0)

#define FAILS(call, status, text)                                \
  do {                                                           \
    error.message[0] = 0;                                        \
    if ((call) != (status) || !strstr(error.message, text)) {    \
      fprintf(stderr, "line %d: %s\n", __LINE__, error.message); \
      exit(1);                                                   \
    }                                                            \
  } while (0)

static _Thread_local int requests;
static _Thread_local ingot_error error;
static model_model *model;

void *__real_malloc(size_t);
void *__real_calloc(size_t, size_t);
int __real_posix_memalign(void **, size_t, size_t);
int __real_pthread_mutex_lock(pthread_mutex_t *);
int __real_sched_yield(void);
void *__wrap_malloc(size_t size) { return requests++, __real_malloc(size); }
void *__wrap_calloc(size_t count, size_t size) { return requests++, __real_calloc(count, size); }
int __wrap_posix_memalign(void **memory, size_t alignment, size_t size) {
  return requests++, __real_posix_memalign(memory, alignment, size);
}
int __wrap_pthread_mutex_lock(pthread_mutex_t *lock) {
  return requests++, __real_pthread_mutex_lock(lock);
}
int __wrap_sched_yield(void) { return requests++, __real_sched_yield(); }

static model_session *new_session(int threads) {
  model_session *session;
  CHECK(!model_session_create(model, threads, &session, NULL));
  return session;
}

static ingot_tensor matrix(void *data, int64_t rows) {
  return (ingot_tensor){data, INGOT_FLOAT32, 2, {rows, 4}};
}

static void run_forward(model_session *session, int rows) {
  static _Thread_local float x[ROWS * 4], y[ROWS * 4];
  for (int i = 0; i < rows * 4; i++) x[i] = i + rows, y[i] = -1;
  ingot_tensor input = matrix(x, rows), output = {.data = y};
  CHECK(!model_output_shapes(session, FORWARD, &input, 1, &output, 1, NULL));
  CHECK(output.data == y && output.rank == 2 && output.shape[0] == rows && output.shape[1] == 4);
  CHECK(!model_run(session, FORWARD, &input, 1, &output, 1, NULL));
  for (int i = 0; i < rows * 4; i++) CHECK(y[i] == x[i] * (i % 4 + 1) + 1);
}

static void check_introspection(void) {
  CHECK(model_find_entry(model, "bump") == BUMP && model_find_entry(model, "none") == -1);
  CHECK(model_entry(model, BUMP).input_count == 2 && !model_entry(model, 6).name);
  CHECK(model_input(model, BUMP, 0).mutated && !model_input(model, BUMP, 2).name);
  CHECK(!strcmp(model_output(model, LOOKUP, 0).name, "found") && !model_output(model, -1, 0).name);
  CHECK(model_has_state(model) && model_default_threads() >= 1);
}

static void check_refusals(void) {
  model_session *session = new_session(1), *none;
  float data[64] = {0};
  ingot_tensor x = matrix(data, 2), y = matrix(data + 8, 2), bad;
#define FORWARD_WITH(input, output) model_run(session, FORWARD, input, 1, output, 1, &error)
  CHECK(!FORWARD_WITH(&x, &y));
  FAILS(model_run(NULL, 0, &x, 1, &y, 1, &error), INGOT_ERROR_USAGE, "NULL");
  FAILS(FORWARD_WITH(NULL, &y), INGOT_ERROR_USAGE, "NULL");
  FAILS(FORWARD_WITH(&x, NULL), INGOT_ERROR_USAGE, "NULL");
  FAILS(model_run(session, 9, &x, 1, &y, 1, &error), INGOT_ERROR_USAGE, "no entry point 9");
  FAILS(model_run(session, 0, &x, 2, &y, 1, &error), INGOT_ERROR_INPUT, "1 inputs, but got 2");
  FAILS(model_run(session, 0, &x, 1, &y, 0, &error), INGOT_ERROR_INPUT, "1 outputs, but got 0");
  FAILS(model_session_create(model, -1, &none, &error), INGOT_ERROR_USAGE, "threads is -1");
  bad = x, bad.dtype = 77;
  FAILS(FORWARD_WITH(&bad, &y), INGOT_ERROR_INPUT, "input 'x' has dtype unknown, expected float32");
  bad = x, bad.rank = 99;
  FAILS(FORWARD_WITH(&bad, &y), INGOT_ERROR_INPUT, "rank 99, expected 2");
  bad = matrix(data, -1);
  FAILS(FORWARD_WITH(&bad, &y), INGOT_ERROR_INPUT, "size -1 on axis 0 (rows), expected 0 to 1");
  bad = matrix(NULL, 2);
  FAILS(FORWARD_WITH(&bad, &y), INGOT_ERROR_INPUT, "input 'x' is NULL");
  bad = matrix((char *)data + 65, 2);
  FAILS(FORWARD_WITH(&x, &bad), INGOT_ERROR_INPUT, "output 'y' is not aligned to 4");
  bad = matrix(data + 8, 3);
  FAILS(FORWARD_WITH(&x, &bad), INGOT_ERROR_INPUT, "output 'y' has shape [3, 4], expected [2, 4]");
  bad = matrix(data + 7, 2);
  FAILS(FORWARD_WITH(&x, &bad), INGOT_ERROR_INPUT, "output 'y' overlaps input 'x'");
  FAILS(FORWARD_WITH(&bad, &x), INGOT_ERROR_INPUT, "input 'x' overlaps output 'y'");
  bad = matrix(NULL, 0);
  CHECK(!FORWARD_WITH(&bad, &bad));

  /* The square of the first is exactly 0 in 64 bits. */
  const int64_t huge[] = {INT64_C(1) << 32, INT64_C(1) << 61, INT64_MAX};
  for (int i = 0; i < 3; i++) {
    size_t size;
    bad = (ingot_tensor){data, INGOT_INT64, 1, {huge[i]}};
    FAILS(model_workspace_size(session, LOOKUP, &bad, 1, &size, &error), INGOT_ERROR_INPUT,
          "too large");
  }
  run_forward(session, 2);
  model_session_destroy(session);
}

static ingot_status tally(model_session *session, int64_t n, int64_t *total) {
  ingot_tensor input = {&n, INGOT_INT64, 0, {0}}, output = {total, INGOT_INT64, 0, {0}};
  return model_run(session, TALLY, &input, 1, &output, 1, &error);
}

static void check_state(void) {
  model_session *session = new_session(1), *other = new_session(1);
  int64_t total;
  CHECK(!tally(session, 1, &total) && total == 105);
  FAILS(tally(session, 1, NULL), INGOT_ERROR_INPUT, "NULL");
  CHECK(!tally(session, 2, &total) && total == 155);
  CHECK(!tally(other, 100, &total) && total == 6);
  FAILS(tally(session, 0, &total), INGOT_ERROR_RUN, "division by zero, in aten.div");
  FAILS(tally(session, 1, &total), INGOT_ERROR_STATE, "reset");
  model_reset(session, NULL);
  CHECK(!tally(session, 50, &total) && total == 7);
  model_session_destroy(session);
  model_session_destroy(other);
}

static void check_workspace(void) {
  static _Alignas(INGOT_ALIGNMENT) char lent[ROWS * 16 + 64];
  model_session *session = new_session(1);
  ingot_tensor largest = matrix(NULL, ROWS);
  size_t size;
  CHECK(!model_workspace_size(session, FORWARD, &largest, 1, &size, NULL) && size == sizeof lent);
  for (int lending = 0; lending < 2; lending++) {
    CHECK(!(lending ? model_set_workspace(session, lent, size, NULL)
                    : model_reserve(session, size, NULL)));
    int before = requests;
    for (int rows = 0; rows <= ROWS; rows += ROWS / 4) run_forward(session, rows);
    CHECK(requests == before);
  }
  FAILS(model_set_workspace(session, lent + 1, 8, &error), INGOT_ERROR_USAGE, "aligned to 64");
  CHECK(!model_set_workspace(session, lent, 64, NULL));
  ingot_tensor x = matrix(lent + 64, 1), y = matrix(lent + 128, 1);
  FAILS(FORWARD_WITH(&x, &y), INGOT_ERROR_MEMORY, "has 64 bytes, but 128 are needed");
  CHECK(!model_set_workspace(session, NULL, 0, NULL));
  int before = requests;
  run_forward(session, ROWS);
  CHECK(requests == before + 1);
  model_session_destroy(session);
}

static void backwards(void *calls, int count, ingot_task *task, void *argument) {
  ++*(int *)calls;
  while (count--) task(argument, count);
}

static void check_own_parallel_for(void) {
  model_session *session = new_session(2);
  int calls = 0;
  CHECK(!model_set_parallel_for(session, 5, backwards, &calls, NULL));
  run_forward(session, 3);
  CHECK(calls == 0);
  run_forward(session, ROWS - 1);
  CHECK(calls == 2);
  model_session_destroy(session);
}

static void mark(void *marks, int index) { ((int *)marks)[index]++; }

static void *keep_running(void *pool) {
  model_session *session = new_session(pool ? 1 : 3);
  if (pool) CHECK(!model_set_parallel_for(session, 4, model_pool_run, pool, NULL));
  for (int i = 0; i < 12; i++) {
    run_forward(session, ROWS - 487 * i);
    int marks[9] = {0};
    if (pool) model_pool_run(pool, i % 10, mark, marks);
    for (int k = 0; pool && k < 9; k++) CHECK(marks[k] == (k < i % 10));
    /* Long enough for the workers to fall asleep. */
    if (i % 6 == 5) nanosleep(&(struct timespec){0, 20000000}, NULL);
  }
  int64_t index[2000];
  float found[2000];
  for (int i = 0; i < 2000; i++) index[i] = i % 100 == 99 ? 4 : 0;
  ingot_tensor input = {index, INGOT_INT64, 1, {2000}}, output = {found, INGOT_FLOAT32, 1, {2000}};
  FAILS(model_run(session, LOOKUP, &input, 1, &output, 1, &error), INGOT_ERROR_RUN,
        "index 4 is out of bounds for an axis of size 4, in aten.index at sample.py:7");
  model_reset(session, NULL);
  run_forward(session, ROWS);
  model_session_destroy(session);
  return NULL;
}

static void check_threads(void) {
  void *pool;
  pthread_t threads[8];
  CHECK(!model_pool_create(4, &pool, NULL));
  for (int i = 0; i < 8; i++)
    CHECK(!pthread_create(&threads[i], NULL, keep_running, i % 4 ? pool : NULL));
  for (int i = 0; i < 8; i++) pthread_join(threads[i], NULL);
  model_pool_destroy(pool);
}

/* Each copy is exactly as long as it claims, so that a sanitizer sees any read past it. */
static void check_files_in_memory(const char *path) {
  static char content[4096];
  FILE *file = fopen(path, "rb");
  size_t size = fread(content, 1, sizeof content, file);
  fclose(file);
  for (size_t length = 1; length <= size; length++) {
    void *copy;
    model_model *opened;
    CHECK(!posix_memalign(&copy, INGOT_ALIGNMENT, length));
    memcpy(copy, content, length);
    ingot_status status = model_open_memory(copy, length, &opened, NULL);
    CHECK(length == size ? !status : status == INGOT_ERROR_FILE && !opened);
    model_close(opened);
    FAILS(model_open_memory((char *)copy + 1, 0, &opened, &error), INGOT_ERROR_USAGE, "aligned");
    free(copy);
  }
}

static void write_file(const char *path, const char *content, size_t size) {
  FILE *file = fopen(path, "wb");
  CHECK(file && fwrite(content, 1, size, file) == size && !fclose(file));
}

/* The last weight is 4, and the bias 1. */
static float last_result(const model_model *opened) {
  float x[4] = {1, 1, 1, 1}, y[4];
  ingot_tensor input = {x, INGOT_FLOAT32, 2, {1, 4}}, output = {y, INGOT_FLOAT32, 2, {1, 4}};
  model_session *session;
  CHECK(!model_session_create(opened, 1, &session, NULL));
  CHECK(!model_run(session, FORWARD, &input, 1, &output, 1, NULL));
  model_session_destroy(session);
  return y[3];
}

static void check_changing_files(const char *path) {
  static _Alignas(INGOT_ALIGNMENT) char content[4096];
  const char *live = "live.ingot", *mismatch = "the weights do not match their checksum";
  FILE *file = fopen(path, "rb");
  size_t size = fread(content, 1, sizeof content, file);
  fclose(file);
  write_file(live, content, size);
  model_model *copied, *mapped, *refused;
  CHECK(!model_open(live, &copied, NULL) && !model_open_mapped(live, &mapped, NULL));
  CHECK(last_result(copied) == 5 && last_result(mapped) == 5);
  model_close(mapped);

  content[size - 1] ^= 0x20;
  write_file(live, content, size);
  CHECK(last_result(copied) == 5);
  FAILS(model_open(live, &refused, &error), INGOT_ERROR_FILE, mismatch);
  FAILS(model_open_mapped(live, &refused, &error), INGOT_ERROR_FILE, mismatch);
  FAILS(model_open_memory(content, size, &refused, &error), INGOT_ERROR_FILE, mismatch);

  for (size_t length = 0; length < size; length += 7) {
    const char *message = length < 8 ? "not an Ingot file" : "cut short";
    write_file(live, content, length);
    CHECK(last_result(copied) == 5);
    FAILS(model_open(live, &refused, &error), INGOT_ERROR_FILE, message);
    FAILS(model_open_mapped(live, &refused, &error), INGOT_ERROR_FILE, message);
  }
  model_close(copied);
}

int main(int argc, char **argv) {
  CHECK(argc == 2);
  FAILS(model_open("absent.ingot", &model, &error), INGOT_ERROR_FILE, "cannot open absent.ingot");
  FAILS(model_open(".", &model, &error), INGOT_ERROR_FILE, "not an Ingot file");
  FAILS(model_open_mapped("absent.ingot", &model, &error), INGOT_ERROR_FILE, "cannot open absent");
  FAILS(model_open_mapped(".", &model, &error), INGOT_ERROR_FILE, "not an Ingot file");
  CHECK(!model_open(argv[1], &model, NULL));
  check_introspection();
  check_refusals();
  check_state();
  check_workspace();
  check_own_parallel_for();
  check_threads();
  check_files_in_memory(argv[1]);
  check_changing_files(argv[1]);
  model_close(model);
  puts("passed");
  return 0;
}
