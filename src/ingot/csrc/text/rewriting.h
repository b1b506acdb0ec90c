/* The steps that rewrite a piece of text: normalizers, and parts of some pre-tokenizers. */
#pragma once

#include "tables.h"

#define ITSELF 0xff /* In a replacement, this byte stands for the character that is replaced. */
#define SHORT_GRAPHEME 5

/* Replacement 0 is not used: it leaves a character as it is. */
static void map_chars(const char_table *chosen, const strings *replacements, span text,
                      buffer *out) {
  const uint8_t *kept = text.start;
  for (const uint8_t *at = text.start; at < text.end;) {
    const uint8_t *first = at;
    uint32_t index = value_of(chosen, next_char(&at, text.end));
    if (!index) continue;
    append(out, (span){kept, first});
    span with = string_at(replacements, index);
    for (const uint8_t *mark; (mark = memchr(with.start, ITSELF, size_of(with)));
         with.start = mark + 1) {
      append(out, (span){with.start, mark});
      append(out, (span){first, at});
    }
    append(out, with);
    kept = at;
  }
  append(out, (span){kept, text.end});
}

static void map_bytes(const words *chars, span text, buffer *out) {
  uint8_t *to = extend(out, size_of(text), 4);
  if (!to) return;
  for (const uint8_t *at = text.start; at < text.end; at++) to += write_char(chars->at[*at], to);
  out->size = to - out->bytes;
}

/* A stable sort by combining class, with one pass for each class that occurs. */
static void sort_marks(const char_table *classes, span marks, buffer *out) {
  for (uint32_t wanted = 0, next; wanted != NONE; wanted = next) {
    next = NONE;
    for (const uint8_t *at = marks.start; at < marks.end;) {
      const uint8_t *first = at;
      uint32_t class = value_of(classes, next_char(&at, marks.end));
      if (class == wanted) append(out, (span){first, at});
      if (class > wanted && class < next) next = class;
    }
  }
}

/* Unicode's canonical ordering. */
static void reorder(const char_table *classes, span text, buffer *out) {
  const uint8_t *kept = text.start, *marks = text.start;
  uint32_t last = 0;
  int is_sorted = 1;
  for (const uint8_t *at = text.start, *first = at; first < text.end;) {
    first = at;
    uint32_t class = at < text.end ? value_of(classes, next_char(&at, text.end)) : 0;
    if (!class && !is_sorted) {
      append(out, (span){kept, marks});
      sort_marks(classes, (span){marks, first}, out);
      kept = first;
    }
    if (!class) marks = at;
    is_sorted = !class || (is_sorted && last <= class);
    last = class;
  }
  append(out, (span){kept, text.end});
}

/* Unicode's canonical composition. `marks` collects those that do not join the starter. */
static void compose(const char_table *classes, const pair_table *composites, span text,
                    buffer *marks, buffer *out) {
  uint32_t starter = NONE, last = 0;
  marks->size = 0;
  for (const uint8_t *at = text.start; at < text.end;) {
    uint32_t code = next_char(&at, text.end), class = value_of(classes, code);
    int may_join = starter != NONE && code >= 0x80 && (!marks->size || last < class);
    uint32_t joined = may_join ? value_of_pair(composites, starter, code) : NONE;
    if (joined != NONE) {
      starter = joined;
    } else if (class) {
      append_char(marks, code);
      last = class;
    } else {
      if (starter != NONE) append_char(out, starter);
      if (marks->size) append(out, contents(marks));
      starter = code, marks->size = 0;
    }
  }
  if (starter != NONE) append_char(out, starter);
  if (marks->size) append(out, contents(marks));
}

/* Appends the replacement for the shortest key that starts the text, if there is one. */
static int replace_by_key(const trie *keys, const strings *replacements, span text, buffer *out) {
  prefix found = {0, NONE, text.start};
  if (!next_prefix(keys, &found, text.end)) return 0;
  append(out, string_at(replacements, found.value));
  return 1;
}

/* SentencePiece's map of characters, as `tokenizers` applies it: to a short grapheme as a whole, or
   else to each of its characters. */
static void map_graphemes(const automaton *grapheme, const trie *keys, const strings *replacements,
                          span text, buffer *out) {
  while (text.start < text.end) {
    span whole = {text.start, match(grapheme, text)};
    if (whole.end == whole.start) next_char(&whole.end, text.end);
    text.start = whole.end;
    if (size_of(whole) <= SHORT_GRAPHEME && replace_by_key(keys, replacements, whole, out))
      continue;
    for (span one = {whole.start, whole.start}; one.start < whole.end; one.start = one.end) {
      next_char(&one.end, whole.end);
      if (size_of(one) == size_of(whole) || !replace_by_key(keys, replacements, one, out))
        append(out, one);
    }
  }
}

static void replace(const automaton *pattern, span with, span text, buffer *out) {
  while (text.start < text.end) {
    span found = search(pattern, text);
    append(out, (span){text.start, found.start});
    if (found.start < found.end) append(out, with);
    text.start = found.end;
  }
}

enum { SPACE = 1, WORD = 2 };

static const uint8_t *after_spaces(const char_table *kinds, span text) {
  for (const uint8_t *at = text.start; at < text.end; text.start = at)
    if (value_of(kinds, next_char(&at, text.end)) != SPACE) break;
  return text.start;
}

static const uint8_t *before_spaces(const char_table *kinds, span text) {
  for (const uint8_t *at = text.end; at > text.start; text.end = at)
    if (value_of(kinds, previous_char(&at, text.start)) != SPACE) break;
  return text.end;
}
