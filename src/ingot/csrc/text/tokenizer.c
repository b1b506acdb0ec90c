/* The constant class behind ingot.Tokenizer. tasks/tokenizer/library.py has its schemas. */
#include "spelling.h"
#include "steps.h"

#define TABLES_VERSION 1

struct tokenizer {
  span tables;
  void *owned; /* The tables, if they are a copy. */
  vocabulary known;
  spellings spelled;
  words before, after; /* The template's tokens around a text. */
  uint32_t keeps_end;  /* Whether truncation cuts the start. */
  uint32_t step_count;
  step steps[];
};

int tokenizer_set_state(const void *bytes, size_t size, struct tokenizer **made,
                        ingot_error *error) {
  span tables = {bytes, (const uint8_t *)bytes + size};
  reader in = {tables, 0};
  if (read_number(&in) > TABLES_VERSION) return ingot_fail(error, "a newer Ingot made its tables");
  uint32_t step_count = read_number(&in);
  if (!require(&in, step_count <= MAX_STEPS)) step_count = 0;
  struct tokenizer *self = calloc(1, sizeof *self + step_count * sizeof(step));
  if (!self) return ingot_fail(error, "out of memory");
  self->tables = tables, self->step_count = step_count;
  self->known = read_vocabulary(&in);
  uint32_t tokens = size_of(self->known.flags);
  for (uint32_t i = 0; i < step_count; i++) read_step(&in, tokens, &self->steps[i]);
  self->before = read_words(&in, tokens, 0), self->after = read_words(&in, tokens, 0);
  self->keeps_end = read_number(&in);
  self->spelled = read_spellings(&in, tokens);
  if (require(&in, size_of(in.rest) == 0)) return *made = self, 0;
  free(self);
  return ingot_fail(error, "its tables are damaged");
}

int tokenizer_create(const ingot_tensor *tables, struct tokenizer **made, ingot_error *error) {
  size_t size = ingot_count(tables);
  void *copy = malloc(size + 1);
  if (!copy) return ingot_fail(error, "out of memory");
  int status = tokenizer_set_state(memcpy(copy, tables->data, size), size, made, error);
  if (status) free(copy);
  else (*made)->owned = copy;
  return status;
}

void tokenizer_destroy(struct tokenizer *self) {
  free(self->owned);
  free(self);
}

size_t tokenizer_get_state(const struct tokenizer *self, void *bytes, size_t capacity) {
  size_t size = size_of(self->tables);
  if (size <= capacity) memcpy(bytes, self->tables.start, size);
  return size;
}

/* The ids of all texts. It counts those for which there is no room. */
typedef struct {
  int64_t *ids, room, count;
} collector;

static void collect(collector *all, const uint32_t *ids, size_t first, size_t end) {
  for (size_t at = first; at < end; at++, all->count++)
    if (all->count < all->room) all->ids[all->count] = ids[at];
}

/* `most` leaves out the template's tokens. */
static void collect_text(const struct tokenizer *self, const buffer *found, size_t most,
                         int has_template, collector *all) {
  size_t count = found->size / sizeof(uint32_t), kept = count < most ? count : most;
  size_t first = self->keeps_end ? count - kept : 0;
  if (has_template) collect(all, self->before.at, 0, self->before.count);
  collect(all, (const uint32_t *)found->bytes, first, first + kept);
  if (has_template) collect(all, self->after.at, 0, self->after.count);
}

static int check_lengths(const ingot_tensor *lengths, int64_t bytes, ingot_error *error) {
  const int64_t *each = lengths->data;
  int64_t rest = bytes;
  for (int64_t i = 0; rest >= 0 && i < ingot_count(lengths); i++)
    rest = each[i] < 0 ? -1 : rest - each[i];
  if (!rest) return 0;
  return ingot_fail(error, "the lengths do not add up to the text's %lld bytes", (long long)bytes);
}

/* Plain bytes are a message within a chat template, whose own bytes the user has not seen. */
static int fail_at_byte(const uint8_t *plain, int64_t number, int64_t at, ingot_error *error) {
  int is_message = plain && plain[at];
  int64_t start = is_message ? at : 0;
  while (start > 0 && plain[start - 1]) start--;
  return ingot_fail(error, "%stext %lld is not UTF-8, at byte %lld; convert it from its encoding",
                    is_message ? "a message in " : "", (long long)number, (long long)(at - start));
}

static int encode_text(encoder *job, span text, int64_t number, ingot_error *error) {
  const uint8_t *invalid = find_invalid(text);
  if (invalid) return fail_at_byte(job->plain, number, invalid - text.start, error);
  if (size_of(text) <= INT32_MAX) run_steps(job, text);
  if (size_of(text) > INT32_MAX || has_failed(job))
    return ingot_fail(error, "text %lld takes too much memory; cut it up", (long long)number);
  if (!job->cut.lacks_token) return 0;
  return ingot_fail(error, "text %lld has a character for which the vocabulary has no token",
                    (long long)number);
}

/* A `limit` of 0 means none. The size of `ids` is the room, so with none this only counts. */
int tokenizer_encode(const struct tokenizer *self, const ingot_tensor *text,
                     const ingot_tensor *lengths, const ingot_tensor *plain, int64_t room,
                     int64_t limit, bool has_template, ingot_tensor *ids, ingot_tensor *counts,
                     ingot_error *error) {
  int64_t bytes = ingot_count(text), texts = ingot_count(lengths);
  if (ids->dtype != INGOT_INT64 || ingot_count(ids) != room || counts->dtype != INGOT_INT64 ||
      ingot_count(counts) != texts)
    return ingot_fail(error, "the results do not fit the texts");
  if (plain && ingot_count(plain) != bytes)
    return ingot_fail(error, "plain needs a flag for each of the %lld bytes", (long long)bytes);
  int64_t added = has_template ? (int64_t)self->before.count + self->after.count : 0;
  if (limit && limit <= added)
    return ingot_fail(error, "max_length must be over the %d tokens of the template", (int)added);
  size_t most = limit && (uint64_t)limit < SIZE_MAX ? (size_t)(limit - added) : SIZE_MAX;
  encoder job = {.steps = self->steps,
                 .step_count = self->step_count,
                 .cut = {.known = &self->known},
                 .wanted = self->keeps_end ? SIZE_MAX : most};
  collector all = {ids->data, room, 0};
  const uint8_t *start = bytes ? text->data : self->tables.start;
  int status = check_lengths(lengths, bytes, error);
  for (int64_t i = 0, at = 0; !status && i < texts; i++) {
    int64_t end = at + ((const int64_t *)lengths->data)[i], before = all.count;
    if (plain && bytes) job.plain = (const uint8_t *)plain->data + at;
    status = encode_text(&job, (span){start + at, start + end}, i, error);
    collect_text(self, &job.cut.ids, most, has_template, &all);
    ((int64_t *)counts->data)[i] = all.count - before;
    at = end;
  }
  release(&job);
  for (int64_t at = all.count; at < room; at++) all.ids[at] = 0;
  return status;
}

/* As for `encode`, `size` is that of the whole text, whatever the room. */
int tokenizer_decode(const struct tokenizer *self, const ingot_tensor *ids, int64_t room,
                     bool keeps_special, bool is_partial, ingot_tensor *text, int64_t *size,
                     ingot_error *error) {
  if (text->dtype != INGOT_UINT8 || ingot_count(text) != room)
    return ingot_fail(error, "the result does not fit the tokens");
  if (!self->spelled.later.count)
    return ingot_fail(error, "this tokenizer was made only to encode");
  sequence given = {ids->data, ingot_count(ids), keeps_special, is_partial};
  for (int64_t i = 0; i < given.count; i++)
    if (given.ids[i] < 0)
      return ingot_fail(error, "%lld is no token's id", (long long)given.ids[i]);
  buffer out = {0};
  if (given.count) spell(&self->spelled, self->known.flags, given, &out);
  *size = out.size;
  for (int64_t at = 0; at < room; at++)
    ((uint8_t *)text->data)[at] = at < *size ? out.bytes[at] : 0;
  free(out.bytes);
  return out.has_failed ? ingot_fail(error, "out of memory") : 0;
}
