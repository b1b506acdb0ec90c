/* From tokens back to text. A decoder's rules were applied to each token beforehand. */
#pragma once

#include "subwords.h"

#define REPLACEMENT_CHAR 0xfffd

typedef struct {
  strings later; /* The text of each token. There is none at all if it was left out. */
  strings first; /* The same at the start of a text; or none, if that makes no difference. */
  span missing;  /* A flag for each id that is no token. */
  uint32_t stripped; /* A byte to drop from the start of the text, or NONE. */
  strings tightened; /* Phrases that lose their spaces, one after another. */
} spellings;

static spellings read_spellings(reader *in, uint32_t tokens) {
  spellings made;
  made.later = read_strings(in), made.first = read_strings(in);
  made.missing = read_text(in), made.stripped = read_number(in);
  made.tightened = read_strings(in);
  require(in, made.later.count == size_of(made.missing) && made.later.count <= tokens);
  require(in, made.first.count == 0 || made.first.count == made.later.count);
  return made;
}

/* Tokens for single bytes count only if their whole run is valid. */
static void end_raw_bytes(buffer *joined, size_t count) {
  if (!count || joined->has_failed) return;
  span run = contents(joined);
  run.start = run.end - count;
  if (!find_invalid(run)) return;
  joined->size -= count;
  while (count--) append_char(joined, REPLACEMENT_CHAR);
}

typedef struct {
  const int64_t *ids;
  int64_t count;
  int keeps_special;
  int is_partial; /* Whether to hold back what later tokens could still change. */
} sequence;

static void join_tokens(const spellings *spelled, span flags, sequence given, buffer *joined) {
  const strings *texts = spelled->first.count ? &spelled->first : &spelled->later;
  size_t raw = 0;
  for (const int64_t *id = given.ids; id < given.ids + given.count; id++) {
    if ((uint64_t)*id >= texts->count || spelled->missing.start[*id]) continue;
    if (flags.start[*id] & SPECIAL && !given.keeps_special) continue;
    span text = string_at(texts, *id);
    if (flags.start[*id] & RAW_BYTE) raw += size_of(text);
    else end_raw_bytes(joined, raw), raw = 0;
    append(joined, text);
    texts = &spelled->later;
  }
  if (given.is_partial && !joined->has_failed) joined->size -= raw;
  else end_raw_bytes(joined, raw);
}

/* Where the part of the text starts that more text could still make into one of the phrases. */
static size_t unsettled(const strings *phrases, span text) {
  const uint8_t *at = text.end;
  while (at > text.start && memchr(phrases->pool.start, at[-1], size_of(phrases->pool))) at--;
  const uint8_t *space = memchr(at, ' ', text.end - at);
  return (space ? space : text.end) - text.start;
}

static void tighten(span phrase, buffer *text) {
  size_t kept = 0, size = size_of(phrase);
  for (size_t at = 0, end = 0; at < text->size; at++) {
    if (at >= end && size <= text->size - at && !memcmp(text->bytes + at, phrase.start, size))
      end = at + size;
    if (at >= end || text->bytes[at] != ' ') text->bytes[kept++] = text->bytes[at];
  }
  text->size = kept;
}

/* Appends valid UTF-8, with U+FFFD for whatever is not. */
static void spell(const spellings *spelled, span flags, sequence given, buffer *out) {
  buffer joined = {0};
  join_tokens(spelled, flags, given, &joined);
  if (given.is_partial && joined.size)
    joined.size = unsettled(&spelled->tightened, contents(&joined));
  for (uint32_t i = 0; i < spelled->tightened.count; i++)
    tighten(string_at(&spelled->tightened, i), &joined);
  span text = contents(&joined);
  if (joined.size && *text.start == spelled->stripped) text.start++;
  while (text.start < text.end) {
    const uint8_t *invalid = find_invalid(text);
    append(out, (span){text.start, invalid ? invalid : text.end});
    if (!invalid) break;
    text.start = invalid;
    if (check_char(&text.start, text.end) != CUT_SHORT || !given.is_partial)
      append_char(out, REPLACEMENT_CHAR);
  }
  out->has_failed |= joined.has_failed;
  free(joined.bytes);
}
