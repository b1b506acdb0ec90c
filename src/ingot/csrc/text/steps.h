/* From text to words. Each step takes a piece of text, and hands pieces on to the next. */
#pragma once

#include "rewriting.h"
#include "subwords.h"

#define MAX_STEPS 40
/* Steps may write this many bytes for each given, and 2 GB in all: tables may be damaged. */
#define MAX_GROWTH 1024

enum {
  MAP_CHARS, MAP_BYTES, REORDER, COMPOSE, MAP_GRAPHEMES, REPLACE, PREPEND, STRIP, SPLIT, ADDED
};

/* The options of each kind. Those of SPLIT go by whether a stretch matches: bit `is_match` drops
   it, and bit `2 + 2 * was_match + is_match` joins it to the one before. */
enum { UNLESS_THERE = 1, ONLY_AT_START = 2 };
enum { LEFT = 1, RIGHT = 2, WHOLE_WORD = 4 }; /* For STRIP, and for each token of ADDED. */

typedef struct {
  uint32_t kind, options;
  span text;
  words numbers;
  strings replacements;
  char_table chars;
  automaton pattern;
  pair_table pairs;
  trie keys;
} step;

static void read_step(reader *in, uint32_t tokens, step *made) {
  made->kind = read_number(in), made->options = read_number(in);
  switch (made->kind) {
  case MAP_CHARS:
    made->replacements = read_strings(in);
    made->chars = read_char_table(in, made->replacements.count);
    break;
  case MAP_BYTES:
    made->numbers = read_words(in, 0x110000, 0);
    require(in, made->numbers.count == 256);
    break;
  case COMPOSE: made->pairs = read_pair_table(in, 0x110000); /* Fall through. */
  case REORDER:
  case STRIP: made->chars = read_char_table(in, 256); break;
  case MAP_GRAPHEMES:
    made->replacements = read_strings(in);
    made->keys = read_trie(in, made->replacements.count);
    made->pattern = read_automaton(in);
    break;
  case REPLACE: made->text = read_text(in); /* Fall through. */
  case SPLIT: made->pattern = read_automaton(in); break;
  case PREPEND: made->text = read_text(in); break;
  case ADDED: /* A key's value indexes `numbers`, the ids, and `text`, the options. */
    made->numbers = read_words(in, tokens, 0), made->text = read_text(in);
    require(in, made->numbers.count == size_of(made->text));
    made->keys = read_trie(in, made->numbers.count), made->chars = read_char_table(in, 256);
    break;
  default: require(in, 0);
  }
}

/* One text on its way through the steps. */
typedef struct {
  const step *steps;
  uint32_t step_count;
  buffer rewritten[MAX_STEPS];
  cutter cut;
  span text;
  const uint8_t *plain; /* If not NULL, a flag for each byte that cannot be special. */
  size_t wanted;        /* The rest of the text does not matter after so many ids. */
  int64_t budget;
} encoder;

static int has_failed(const encoder *self) {
  return self->budget < 0 || self->cut.ids.has_failed || self->cut.work.has_failed;
}

static int is_over(const encoder *self) {
  return self->cut.ids.size / sizeof(uint32_t) >= self->wanted || has_failed(self);
}

static void run_step(encoder *self, uint32_t index, span piece, int is_at_start);

static void split(encoder *self, uint32_t index, span piece, int is_at_start) {
  const step *own = &self->steps[index];
  span held = {piece.start, piece.start}, found = held;
  for (int was_match = 0, is_match; !is_over(self); was_match = is_match) {
    const uint8_t *at = held.end;
    if (at == found.end) found = search(&own->pattern, (span){at, piece.end});
    is_match = at == found.start;
    if (at == piece.end || !(own->options >> (2 + 2 * was_match + is_match) & 1)) {
      if (!(own->options >> was_match & 1))
        run_step(self, index + 1, held, is_at_start && held.start == piece.start);
      held.start = at;
    }
    if (at == piece.end) return;
    held.end = is_match ? found.end : found.start;
  }
}

/* A piece that a step has rewritten goes by what was found for the piece that it came from. */
static int is_plain(const encoder *self, span piece) {
  size_t at = (uintptr_t)piece.start - (uintptr_t)self->text.start;
  if (!self->plain || at >= size_of(self->text)) return self->cut.is_plain;
  return memchr(self->plain + at, 1, size_of(piece)) != NULL;
}

static int touches_word(const char_table *kinds, span token, span piece) {
  return (token.start > piece.start &&
          value_of(kinds, previous_char(&token.start, piece.start)) == WORD) ||
         (token.end < piece.end && value_of(kinds, next_char(&token.end, piece.end)) == WORD);
}

static void run_between(encoder *self, uint32_t index, span piece, int is_at_start) {
  if (piece.start >= piece.end) return;
  self->cut.is_plain = is_plain(self, piece);
  run_step(self, index + 1, piece, is_at_start);
}

static void split_at_added(encoder *self, uint32_t index, span piece, int is_at_start) {
  const step *own = &self->steps[index];
  const uint8_t *done = piece.start;
  for (const uint8_t *at = piece.start; at < piece.end;) {
    prefix found = longest_prefix(&own->keys, (span){at, piece.end});
    span token = {at++, found.end};
    if (found.value == NONE) continue;
    uint32_t id = own->numbers.at[found.value], options = own->text.start[found.value];
    if (self->cut.known->flags.start[id] & SPECIAL && is_plain(self, token)) continue;
    at = token.end;
    if (options & WHOLE_WORD && touches_word(&own->chars, token, piece)) continue;
    if (options & LEFT)
      token.start =
          token.start < done ? done : before_spaces(&own->chars, (span){done, token.start});
    if (options & RIGHT) token.end = after_spaces(&own->chars, (span){token.end, piece.end});
    run_between(self, index, (span){done, token.start}, is_at_start && done == piece.start);
    if (is_over(self)) return;
    if (token.start < token.end) emit(&self->cut, id);
    done = token.end;
  }
  run_between(self, index, (span){done, piece.end}, is_at_start && done == piece.start);
}

static int prepends(const step *own, span piece, int is_at_start) {
  size_t size = size_of(own->text);
  int is_there = size_of(piece) >= size && !memcmp(piece.start, own->text.start, size);
  return !(own->options & UNLESS_THERE && is_there) &&
         (is_at_start || !(own->options & ONLY_AT_START));
}

static span rewrite(encoder *self, uint32_t index, span piece, int is_at_start) {
  const step *own = &self->steps[index];
  buffer *out = &self->rewritten[index];
  out->size = 0;
  switch (own->kind) {
  case MAP_CHARS: map_chars(&own->chars, &own->replacements, piece, out); break;
  case MAP_BYTES: map_bytes(&own->numbers, piece, out); break;
  case REORDER: reorder(&own->chars, piece, out); break;
  case COMPOSE: compose(&own->chars, &own->pairs, piece, &self->cut.work, out); break;
  case MAP_GRAPHEMES:
    map_graphemes(&own->pattern, &own->keys, &own->replacements, piece, out);
    break;
  case REPLACE: replace(&own->pattern, own->text, piece, out); break;
  case PREPEND:
    if (!prepends(own, piece, is_at_start)) return piece;
    append(out, own->text), append(out, piece);
    break;
  case STRIP:
    if (own->options & LEFT) piece.start = after_spaces(&own->chars, piece);
    if (own->options & RIGHT) piece.end = before_spaces(&own->chars, piece);
    return piece;
  }
  self->budget = out->has_failed ? -1 : self->budget - (int64_t)out->size;
  return contents(out);
}

static void run_step(encoder *self, uint32_t index, span piece, int is_at_start) {
  if (piece.start == piece.end || is_over(self)) return;
  if (index == self->step_count) cut_word(&self->cut, piece);
  else if (self->steps[index].kind == SPLIT) split(self, index, piece, is_at_start);
  else if (self->steps[index].kind == ADDED) split_at_added(self, index, piece, is_at_start);
  else run_step(self, index + 1, rewrite(self, index, piece, is_at_start), is_at_start);
}

/* Leaves the ids in `self->cut`. */
static void run_steps(encoder *self, span text) {
  int64_t allowed = ((int64_t)size_of(text) + 16) * MAX_GROWTH;
  self->budget = allowed < INT32_MAX ? allowed : INT32_MAX;
  self->cut.ids.size = self->cut.is_plain = 0;
  self->text = text;
  run_step(self, 0, text, 1);
}

static void release(encoder *self) {
  for (uint32_t i = 0; i < self->step_count; i++) free(self->rewritten[i].bytes);
  free(self->cut.ids.bytes);
  free(self->cut.work.bytes);
}
