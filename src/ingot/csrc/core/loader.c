/* Opens and checks a .ingot file, and describes the model's entry points. */
#include "runtime.h"

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Ingot's files are little-endian, and are used in place."
#endif

enum { FORMAT_VERSION = 2, MAX_SECTIONS = 256, SECTION_REQUIRED = 1, CHECKSUM_BLOCK = 4096 };

/* The known sections. Only PLAN may be missing. */
enum { HASH, IDENTITY, STATE, OBJECTS, WEIGHTS, PLAN, SECTION_KINDS };
static const char tags[SECTION_KINDS][5] = {"HASH", "IDEN", "STAT", "OBJS", "WGHT", "PLAN"};

typedef struct {
  char magic[8];
  uint32_t version;
  uint32_t checksum; /* The CRC-32 of what follows, up to the end of the section table. */
  uint64_t file_bytes;
  uint64_t section_count;
} file_header;

typedef struct {
  char tag[4];
  uint32_t flags;
  uint64_t offset, bytes;
  uint64_t checksum;
} file_section;

ingot_status ig_report(ingot_error *error, ingot_status status, const char *format, ...) {
  if (error) {
    va_list values;
    va_start(values, format);
    vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
  }
  return status;
}

IG_COLD static uint32_t crc32_update(uint32_t crc, const void *data, size_t bytes) {
  const uint32_t polynomial = 0xEDB88320u;
  crc = ~crc;
  for (size_t i = 0; i < bytes; i++) {
    crc ^= ((const unsigned char *)data)[i];
    for (int bit = 0; bit < 8; bit++) crc = (crc >> 1) ^ (crc & 1 ? polynomial : 0);
  }
  return ~crc;
}

/* Adds the 64-bit words of a block, the last one padded with zeros. */
static uint64_t sum_words(const char *data, size_t bytes) {
  /* Vectorized by hand, since this reads all the weights and the core is compiled for size. */
  typedef uint64_t pair __attribute__((vector_size(16), aligned(1), may_alias));
  pair first = {0}, second = {0};
  const pair *at = (const pair *)data;
  for (; bytes >= 4 * sizeof *at; bytes -= 4 * sizeof *at, at += 4)
    first += at[0] + at[1], second += at[2] + at[3];
  first += second;
  uint64_t sum = first[0] + first[1];
  for (size_t i = 0; i < bytes; i++) sum += (uint64_t)((const unsigned char *)at)[i] << i % 8 * 8;
  return sum;
}

IG_COLD uint32_t ig_checksum(const char *data, size_t bytes) {
  uint32_t crc = 0;
  for (size_t at = 0; at < bytes; at += CHECKSUM_BLOCK) {
    uint64_t sum = sum_words(data + at, bytes - at < CHECKSUM_BLOCK ? bytes - at : CHECKSUM_BLOCK);
    crc = crc32_update(crc, &sum, sizeof sum);
  }
  return crc;
}

IG_COLD static ingot_status check_header(const char *file, size_t bytes, const char *name,
                                         ingot_error *error) {
  const file_header *header = (const file_header *)file;
  if (bytes < sizeof header->magic || memcmp(file, IG_MAGIC, sizeof header->magic))
    return ig_report(error, INGOT_ERROR_FILE, "%s is not an Ingot file", name);
  if (bytes < sizeof *header) return ig_damaged(name, "it is cut short", error);
  if (header->version > FORMAT_VERSION)
    return ig_report(error, INGOT_ERROR_FILE,
                     "%s has format version %lu, but this library reads up to version %d; "
                     "use a newer Ingot", name, (unsigned long)header->version, FORMAT_VERSION);
  if (header->version < 1 || header->section_count > MAX_SECTIONS)
    return ig_damaged(name, "its header is wrong", error);
  size_t end = sizeof *header + header->section_count * sizeof(file_section);
  size_t start = offsetof(file_header, file_bytes);
  if (bytes < end) return ig_damaged(name, "it is cut short", error);
  if (crc32_update(0, file + start, end - start) != header->checksum)
    return ig_damaged(name, "its header is wrong", error);
  if (bytes != header->file_bytes)
    return ig_damaged(name, bytes < header->file_bytes ? "it is cut short" : "it is too long",
                      error);
  return INGOT_OK;
}

IG_COLD static ingot_status read_file(const char *file, size_t bytes, const char *name,
                                      ig_model **model, ingot_error *error) {
  int variant = ig_choose_variant(error);
  if (variant < 0) return INGOT_ERROR_CPU;
  ingot_status status = check_header(file, bytes, name, error);
  if (status) return status;

  size_t count = ((const file_header *)file)->section_count;
  const file_section *table = (const file_section *)(file + sizeof(file_header));
  ig_section found[SECTION_KINDS] = {0};
  uint64_t used = sizeof(file_header) + count * sizeof *table;
  for (const file_section *section = table; section < table + count; section++) {
    ig_section *known = NULL;
    for (int kind = 0; kind < SECTION_KINDS; kind++)
      if (!memcmp(section->tag, tags[kind], 4)) known = &found[kind];
    if (section->offset % INGOT_ALIGNMENT || section->offset < used || section->offset > bytes ||
        section->bytes > bytes - section->offset || (known && known->start))
      return ig_damaged(name, "its section table is wrong", error);
    used = section->offset + section->bytes;
    if (known)
      *known = (ig_section){file + section->offset, section->bytes};
    else if (section->flags & SECTION_REQUIRED)
      return ig_report(error, INGOT_ERROR_FILE,
                       "%s needs support for section '%.4s'; use a newer Ingot", name,
                       section->tag);
    if (ig_checksum(file + section->offset, section->bytes) != section->checksum)
      return ig_damaged(name, known == &found[WEIGHTS] ? "the weights do not match their checksum"
                                                       : "a section does not match its checksum",
                        error);
  }

  for (int kind = 0; kind < PLAN; kind++)
    if (!found[kind].start) return ig_damaged(name, "a section is missing", error);
  const ig_program *program;
  status = ig_open_program(variant, found[HASH], found[PLAN], found[WEIGHTS].bytes, name, &program,
                           error);
  if (status) return status;
  if (found[WEIGHTS].bytes != (uint64_t)program->weight_bytes ||
      found[STATE].bytes > ig_buffer_bytes(program) || found[IDENTITY].bytes != IG_DIGEST_BYTES)
    status = ig_damaged(name, "a section has the wrong size", error);
  else if (!(*model = malloc(sizeof **model)))
    status = ig_report(error, INGOT_ERROR_MEMORY, "out of memory");
  else
    **model = (ig_model){.program = program,
                         .weights = found[WEIGHTS].start,
                         .initial_state = found[STATE].start,
                         .initial_state_bytes = found[STATE].bytes,
                         .objects = found[OBJECTS].start,
                         .object_bytes = found[OBJECTS].bytes,
                         .identity = found[IDENTITY].start};
  if (status) ig_close_program(program);
  return status;
}

IG_COLD ingot_status IG_PUBLIC(open_memory)(const void *file, size_t size, ig_model **model,
                                            ingot_error *error) {
  if (model) *model = NULL;
  if (!file || !model) return ig_null_argument(error);
  if ((uintptr_t)file % INGOT_ALIGNMENT)
    return ig_report(error, INGOT_ERROR_USAGE, "the %s must be aligned to %d bytes",
                     "file in memory", INGOT_ALIGNMENT);
  return read_file(file, size, "the file in memory", model, error);
}

IG_COLD static ingot_status open_path(const char *path, ig_model **model, ingot_error *error,
                                      int is_mapped) {
  if (model) *model = NULL;
  if (!path || !model) return ig_null_argument(error);
  ig_file file = {.is_mapped = is_mapped};
  ingot_status status = ig_load_file(path, &file, error);
  if (!status) status = read_file(file.start, file.bytes, path, model, error);
  if (status) ig_unload_file(&file);
  else (*model)->file = file;
  return status;
}

IG_COLD ingot_status IG_PUBLIC(open)(const char *path, ig_model **model, ingot_error *error) {
  return open_path(path, model, error, 0);
}

IG_COLD ingot_status IG_PUBLIC(open_mapped)(const char *path, ig_model **model,
                                            ingot_error *error) {
  return open_path(path, model, error, 1);
}

IG_COLD void IG_PUBLIC(close)(ig_model *model) {
  if (!model) return;
  ig_close_program(model->program);
  ig_unload_file(&model->file);
  free(model);
}

IG_COLD static const ig_entry *entry_at(const ig_model *model, int entry) {
  if (!model || entry < 0 || entry >= model->program->entry_count) return NULL;
  const ig_entry *found = &model->program->entries[entry];
  return ig_is_specialization(found) ? NULL : found;
}

IG_COLD int IG_PUBLIC(find_entry)(const ig_model *model, const char *name) {
  for (int entry = 0; name && entry_at(model, entry); entry++)
    if (!strcmp(entry_at(model, entry)->name, name)) return entry;
  return -1;
}

IG_COLD ingot_entry IG_PUBLIC(entry)(const ig_model *model, int entry) {
  const ig_entry *found = entry_at(model, entry);
  if (!found) return (ingot_entry){0};
  return (ingot_entry){found->name, found->input_count, found->output_count};
}

static ingot_port describe(const ig_port *port) {
  return (ingot_port){port->name, port->dtype, port->rank, port->mutated};
}

IG_COLD ingot_port IG_PUBLIC(input)(const ig_model *model, int entry, int index) {
  const ig_entry *found = entry_at(model, entry);
  if (!found || index < 0 || index >= found->input_count) return (ingot_port){0};
  return describe(&found->ports[index]);
}

IG_COLD ingot_port IG_PUBLIC(output)(const ig_model *model, int entry, int index) {
  const ig_entry *found = entry_at(model, entry);
  if (!found || index < 0 || index >= found->output_count) return (ingot_port){0};
  return describe(&found->ports[found->input_count + index]);
}
