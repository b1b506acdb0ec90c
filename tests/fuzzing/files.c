/* libFuzzer's target: opens a file in a runtime, and runs each of its entry points twice.

   An input is a kind, a size for the dynamic axes, and the rest. Checksums would stop nearly every
   mutant at the door, so they are set right. For kind 0 the rest is a whole file. For others it is
   the lengths of the weights and of the objects, the objects, and a plan. */
#include "plan.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { HEADER = 32, RECORD = 32, MOST_TENSOR_BYTES = 1 << 20, MOST_PORTS = 64 };

typedef struct {
  char tag[4];
  uint32_t flags;
  uint64_t offset, bytes, checksum;
} record;

static long opened, ran;

static uint32_t crc32(const unsigned char *data, size_t bytes) {
  uint32_t crc = ~0u;
  for (size_t i = 0; i < 8 * bytes; i++) {
    if (i % 8 == 0) crc ^= data[i / 8];
    crc = crc >> 1 ^ (crc & 1 ? 0xEDB88320u : 0);
  }
  return ~crc;
}

static void seal(char *file, size_t bytes) {
  uint64_t count;
  if (bytes < HEADER) return;
  memcpy(&count, file + 24, sizeof count);
  if (count > (bytes - HEADER) / RECORD) return;
  for (record *each = (record *)(file + HEADER); each < (record *)(file + HEADER) + count; each++)
    if (each->offset <= bytes && each->bytes <= bytes - each->offset)
      each->checksum = ig_checksum(file + each->offset, each->bytes);
  uint32_t crc = crc32((unsigned char *)file + 16, HEADER - 16 + count * RECORD);
  memcpy(file + 12, &crc, sizeof crc);
}

/* Exactly that long, so that a step past its end is seen. */
static char *aligned_block(size_t bytes) {
  void *block;
  if (posix_memalign(&block, INGOT_ALIGNMENT, bytes ? bytes : 1)) abort();
  return memset(block, 0, bytes);
}

static char *wrap(const uint8_t *data, size_t *bytes) {
  size_t weights = (data[0] | data[1] << 8) * 64, objects = data[2] * 64;
  if (objects > *bytes - 3) objects = 0;
  record table[] = {{"HASH", 1, 0, 32, 0}, {"IDEN", 1, 0, 32, 0}, {"STAT", 1, 0, 0, 0},
                    {"OBJS", 1, 0, objects, 0}, {"PLAN", 0, 0, *bytes - 3 - objects, 0},
                    {"WGHT", 1, 0, weights % (1 << 18), 0}};
  uint64_t count = sizeof table / sizeof *table, end = HEADER + sizeof table;
  for (record *each = table; each < table + count; each++)
    end = (each->offset = (end + 63) / 64 * 64) + each->bytes;
  char *file = aligned_block(*bytes = end);
  memcpy(file, "\x89INGOT\r\n\1", 9);
  memcpy(file + 16, &end, sizeof end);
  memcpy(file + 24, &count, sizeof count);
  memcpy(file + HEADER, table, sizeof table);
  memcpy(file + table[3].offset, data + 3, objects);
  memcpy(file + table[4].offset, data + 3 + objects, table[4].bytes);
  return file;
}

static int fill(ingot_tensor *tensor, int byte) {
  int64_t bytes = ig_width(tensor->dtype);
  for (int axis = 0; axis < tensor->rank; axis++)
    if (tensor->shape[axis] < 0 || tensor->shape[axis] > MOST_TENSOR_BYTES ||
        (bytes *= tensor->shape[axis]) > MOST_TENSOR_BYTES)
      return 0;
  tensor->data = memset(malloc(bytes), byte, bytes);
  return 1;
}

/* The interface does not say which shapes an entry point takes, so this looks inside. */
static int make_inputs(ig_binding *binding, int size, int byte, ingot_tensor *inputs) {
  const ig_entry *entry = binding->entry;
  binding->bound = 0;
  for (const ig_symbol *x = entry->symbols; x < entry->symbols + entry->symbol_count; x++)
    binding->sizes[x->slot] = size < x->min ? x->min : size > x->max ? x->max : size;
  ig_measure(binding);
  const int64_t *dim = binding->dims;
  for (int i = 0; i < entry->input_count; i++) {
    inputs[i] = (ingot_tensor){.dtype = entry->ports[i].dtype, .rank = entry->ports[i].rank};
    for (int axis = 0; axis < inputs[i].rank; axis++) inputs[i].shape[axis] = *dim++;
    if (!fill(&inputs[i], byte)) return 0;
  }
  return 1;
}

/* No mark may outlast a run. It differs each time, so that the fuzzer cannot learn to write it. */
static void mark_output(const ingot_tensor *output, int64_t bytes, uint32_t mark) {
  for (int64_t at = 0; at + 4 <= bytes; at += 4) memcpy((char *)output->data + at, &mark, 4);
}

static int is_marked(const ingot_tensor *output, int64_t bytes, uint32_t mark) {
  for (int64_t at = 0; at + 4 <= bytes; at += 4)
    if (!memcmp((char *)output->data + at, &mark, 4)) return 1;
  return 0;
}

static void run_entry(ig_session *session, int number, int size, int byte) {
  ingot_entry entry = runtime_entry(session->model, number);
  ingot_tensor ports[MOST_PORTS] = {0}, *outputs = ports + entry.input_count % MOST_PORTS;
  ingot_error error;
  int ready = entry.input_count + entry.output_count < MOST_PORTS &&
              make_inputs(&session->bindings[number], size, byte, ports) &&
              !runtime_output_shapes(session, number, ports, entry.input_count, outputs,
                                     entry.output_count, &error);
  for (int i = 0; ready && i < entry.output_count; i++) ready = fill(&outputs[i], 0);
  const int64_t *bytes = session->bindings[number].port_bytes + entry.input_count;
  uint32_t mark = 0xFFA51000u + ran % 0x6000; /* A NaN that no arithmetic gives. */
  for (int i = 0; ready && i < entry.output_count; i++) mark_output(&outputs[i], bytes[i], mark);
  /* A new workspace for each run ends where the run's own does. */
  runtime_set_workspace(session, NULL, 0, &error);
  int is_done = 0;
  if (ready && !runtime_run_sized(session, number, ports, entry.input_count, outputs,
                                  entry.output_count, &is_done, &error)) {
    ran += is_done;
    for (int i = 0; is_done && i < entry.output_count; i++) {
      int64_t used = ig_width(outputs[i].dtype);
      for (int axis = 0; axis < outputs[i].rank; axis++) used *= outputs[i].shape[axis];
      if (is_marked(&outputs[i], used, mark)) abort();
    }
  } else {
    runtime_reset(session, &error);
  }
  for (int i = 0; i < MOST_PORTS; i++) free(ports[i].data);
}

static void in_turn(void *context, int count, ingot_task *task, void *argument) {
  (void)context;
  while (count-- > 0) task(argument, count);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  if (size < 5) return 0;
  size_t bytes = size - 2;
  char *file = data[0] ? wrap(data + 2, &bytes) : memcpy(aligned_block(bytes), data + 2, bytes);
  seal(file, bytes);
  ig_model *model;
  ig_session *session;
  ingot_error error;
  if (!runtime_open_memory(file, bytes, &model, &error)) {
    opened++;
    if (!runtime_session_create(model, 1, &session, &error)) {
      runtime_set_parallel_for(session, 1 + data[0] % 3, in_turn, NULL, &error);
      runtime_seed(session, 1);
      for (int entry = 0; entry < 4 && runtime_entry(model, entry).name; entry++) {
        run_entry(session, entry, data[1], 0);
        run_entry(session, entry, data[1] / 2, data[0]);
      }
      size_t length = runtime_state_size(session);
      char *saved = malloc(length);
      if (!runtime_save_state(session, saved, length, &error))
        runtime_restore_state(session, saved, length, &error);
      free(saved);
      runtime_session_destroy(session);
    }
    runtime_close(model);
  }
  free(file);
  return 0;
}

static void report(void) { printf("%ld files opened, %ld runs ended well\n", opened, ran); }

/* Changing one number of a plan to another keeps the rest of it in place. */
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
  if (size < 64 || rand_r(&seed) % 3 == 0) return LLVMFuzzerMutate(data, size, most);
  size_t at = size - 1 - rand_r(&seed) % size, end = at;
  while (at > 0 && data[at - 1] > 127) at--;
  while (end + 1 < size && data[end] > 127) end++;
  int way = rand_r(&seed) % 4, shift = rand_r(&seed) % 64;
  uint64_t bits = way == 0   ? (UINT64_C(1) << shift) + rand_r(&seed) % 5 - 2
                  : way == 1 ? (uint64_t)(rand_r(&seed) % 128)
                             : (data[at] + rand_r(&seed) % 9 - 4) & 127u;
  if (way > 1) return data[at] = (data[at] & 128) | bits, size;
  uint8_t spelt[10];
  size_t length = 0, rest = size - end - 1;
  for (; bits > 127; bits >>= 7) spelt[length++] = bits | 128;
  spelt[length++] = bits;
  if (at + length + rest > most) return size;
  memmove(data + at + length, data + end + 1, rest);
  memcpy(data + at, spelt, length);
  return at + length + rest;
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
  (void)argc, (void)argv;
  return atexit(report);
}
