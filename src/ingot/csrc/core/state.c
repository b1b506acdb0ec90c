/* A session's state: its buffers and its objects, made from the file or from saved bytes. */
#include "runtime.h"

#include "custom.h"

enum { STATE_VERSION = 1 };

/* As in docs/file-format.md. The buffers follow this header, and then the objects. */
typedef struct {
  char magic[8];
  uint32_t version, checksum;
  uint64_t bytes;
  unsigned char identity[IG_DIGEST_BYTES];
  uint64_t unused;
} state_header;

static const char magic[] = "\x89ISTAT\r\n";

static void **handle(const ig_session *session, int object) {
  size_t start = ig_buffer_bytes(session->model->program);
  return (void **)(session->run.state + start + object * INGOT_ALIGNMENT);
}

/* An object's record is its length, padded to INGOT_ALIGNMENT, and what get_state wrote. */
static size_t record_bytes(size_t length) {
  return INGOT_ALIGNMENT + ig_aligned(length);
}

static size_t saved_length(const ig_session *session, int object) {
  const ig_class *kind = session->model->program->classes[object];
  return kind->is_constant ? 0 : kind->get_state(*handle(session, object), NULL, 0);
}

IG_COLD int IG_PUBLIC(has_state)(const ig_model *model) {
  for (int i = 0; model && i < model->program->object_count; i++)
    if (!model->program->classes[i]->is_constant) return 1;
  return model && ig_buffer_bytes(model->program) > 0;
}

IG_COLD void ig_destroy_objects(ig_session *session) {
  const ig_program *program = session->model->program;
  for (int i = 0; i < program->object_count; i++)
    if (*handle(session, i)) program->classes[i]->destroy(*handle(session, i));
}

/* Makes the objects from their records. If any fails, the session keeps all its old objects. It
   makes a constant one only the first time, from the model's file. */
IG_COLD static ingot_status load_objects(ig_session *session, const char *records, size_t bytes,
                                         ingot_error *error) {
  const ig_program *program = session->model->program;
  if (!program->object_count) return INGOT_OK;
  void **objects = calloc(program->object_count, sizeof *objects);
  if (!objects) return ig_report(error, INGOT_ERROR_MEMORY, "out of memory");
  ingot_status status = INGOT_OK;
  int count = 0;
  for (; count < program->object_count; count++) {
    const ig_class *kind = program->classes[count];
    uint64_t length = UINT64_MAX;
    if (bytes >= INGOT_ALIGNMENT) memcpy(&length, records, sizeof length);
    ingot_error cause; /* With an initializer, the library would hold all its bytes. */
    strcpy(cause.message, "its record is cut short");
    if (length <= bytes && record_bytes(length) <= bytes) {
      strcpy(cause.message, "it gave no object");
      if (kind->is_constant && *handle(session, count)) objects[count] = *handle(session, count);
      else if (kind->set_state(records + INGOT_ALIGNMENT, length, &objects[count], &cause))
        objects[count] = NULL;
    }
    if (!objects[count]) {
      status = ig_report(error, INGOT_ERROR_FILE, "cannot make a %s from its state: %.400s",
                         kind->name, cause.message);
      break;
    }
    records += record_bytes(length);
    bytes -= record_bytes(length);
  }
  for (int i = 0; i < count; i++) {
    void *old = *handle(session, i), *unwanted = status ? objects[i] : old;
    if (unwanted && objects[i] != old) program->classes[i]->destroy(unwanted);
    if (!status) *handle(session, i) = objects[i];
  }
  free(objects);
  return status;
}

ingot_status IG_PUBLIC(reset)(ig_session *session, ingot_error *error) {
  if (!session) return ig_null_argument(error);
  const ig_model *model = session->model;
  ingot_status status = load_objects(session, model->objects, model->object_bytes, error);
  if (status) return status;
  size_t stored = model->initial_state_bytes;
  memcpy(session->run.state, model->initial_state, stored);
  ig_clear(session->run.state + stored, ig_buffer_bytes(model->program) - stored);
  session->unfinished = 0;
  return INGOT_OK;
}

int IG_PUBLIC(seed)(ig_session *session, uint64_t seed) {
  if (!session || session->model->program->generator < 0) return 0;
  memcpy(session->run.state + session->model->program->generator, &seed, sizeof seed);
  return 1;
}

IG_COLD size_t IG_PUBLIC(state_size)(const ig_session *session) {
  if (!session) return 0;
  const ig_program *program = session->model->program;
  size_t bytes = sizeof(state_header) + ig_buffer_bytes(program);
  for (int i = 0; i < program->object_count; i++) bytes += record_bytes(saved_length(session, i));
  return bytes;
}

IG_COLD ingot_status IG_PUBLIC(save_state)(const ig_session *session, void *saved, size_t size,
                                           ingot_error *error) {
  if (!session || !saved) return ig_null_argument(error);
  if (session->unfinished) return ig_unfinished(error);
  const ig_program *program = session->model->program;
  state_header header = {.version = STATE_VERSION, .bytes = IG_PUBLIC(state_size)(session)};
  if (size < header.bytes)
    return ig_report(error, INGOT_ERROR_MEMORY, "the %s has %zu bytes, but %zu are needed",
                     "room for the state", size, (size_t)header.bytes);
  char *start = (char *)saved + sizeof header, *end = (char *)saved + header.bytes;
  char *record = start + ig_buffer_bytes(program);
  memcpy(start, session->run.state, record - start);
  memset(record, 0, end - record);
  for (int i = 0; i < program->object_count; i++) {
    const ig_class *kind = program->classes[i];
    uint64_t length = saved_length(session, i);
    if (record_bytes(length) > (size_t)(end - record) ||
        (length &&
         kind->get_state(*handle(session, i), record + INGOT_ALIGNMENT, length) != length))
      return ig_report(error, INGOT_ERROR_RUN, "the size of a %s's state keeps changing",
                       kind->name);
    memcpy(record, &length, sizeof length);
    record += record_bytes(length);
  }
  memcpy(header.magic, magic, sizeof header.magic);
  memcpy(header.identity, session->model->identity, sizeof header.identity);
  header.checksum = ig_checksum(start, end - start);
  memcpy(saved, &header, sizeof header);
  return INGOT_OK;
}

/* Says what is wrong with saved state, or returns NULL. */
IG_COLD static const char *find_problem(const ig_model *model, const char *saved, size_t size) {
  state_header header;
  if (memcmp(saved, magic, size < sizeof header.magic ? size : sizeof header.magic))
    return "is not one that Ingot saved";
  if (size < sizeof header) return "is cut short";
  memcpy(&header, saved, sizeof header);
  if (header.version > STATE_VERSION) return "was saved by a newer Ingot";
  if (memcmp(header.identity, model->identity, sizeof header.identity))
    return "was saved from another model, or with other weights";
  if (size != header.bytes) return size < header.bytes ? "is cut short" : "is too long";
  size -= sizeof header;
  int intact = header.version && !header.unused && size >= ig_buffer_bytes(model->program) &&
               ig_checksum(saved + sizeof header, size) == header.checksum;
  return intact ? NULL : "is damaged";
}

IG_COLD ingot_status IG_PUBLIC(restore_state)(ig_session *session, const void *saved, size_t size,
                                              ingot_error *error) {
  if (!session || !saved) return ig_null_argument(error);
  const char *problem = find_problem(session->model, saved, size);
  if (problem)
    return ig_report(error, INGOT_ERROR_FILE, "the state %s; the session is as it was", problem);
  const char *buffers = (const char *)saved + sizeof(state_header);
  size_t bytes = ig_buffer_bytes(session->model->program);
  ingot_status status =
      load_objects(session, buffers + bytes, size - sizeof(state_header) - bytes, error);
  if (status) return status;
  memcpy(session->run.state, buffers, bytes);
  session->unfinished = 0;
  return INGOT_OK;
}
