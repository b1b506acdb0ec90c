/* The kinds of table that a tokenizer is made of, as tasks/tokenizer/tables.py writes them.

   They are used in place. Reading one checks every index in it, so that no lookup has to. */
#pragma once

#include "utf8.h"

#define NONE UINT32_MAX

/* After the first problem it gives only zeros and empty arrays. */
typedef struct {
  span rest;
  int is_damaged;
} reader;

static int require(reader *in, int condition) { return !(in->is_damaged |= !condition); }

/* Numbers and arrays are padded to 8 bytes. */
static const void *take(reader *in, uint64_t bytes) {
  uint64_t padded = (bytes + 7) / 8 * 8;
  if (!require(in, padded <= size_of(in->rest))) return NULL;
  return (in->rest.start += padded) - padded;
}

static uint32_t read_number(reader *in) {
  const uint32_t *number = take(in, sizeof *number);
  return number ? *number : 0;
}

static const void *read_array(reader *in, size_t item, uint32_t *count) {
  *count = read_number(in);
  const void *items = take(in, (uint64_t)*count * item);
  if (!items) *count = 0;
  return items ? items : in->rest.start;
}

typedef struct {
  const uint32_t *at;
  uint32_t count;
} words;

/* Each is below `limit`, or NONE if that is allowed. */
static words read_words(reader *in, uint32_t limit, int allows_none) {
  words made;
  made.at = read_array(in, sizeof *made.at, &made.count);
  for (uint32_t i = 0; i < made.count; i++)
    require(in, made.at[i] < limit || (allows_none && made.at[i] == NONE));
  return made;
}

/* The bounds of consecutive ranges, up to `end`. There is at least one bound. */
static words read_bounds(reader *in, uint32_t end) {
  words made = read_words(in, end + 1, 0);
  require(in, made.count > 0);
  for (uint32_t i = 1; i < made.count; i++) require(in, made.at[i - 1] <= made.at[i]);
  return made;
}

static span read_text(reader *in) {
  uint32_t size;
  const uint8_t *start = read_array(in, 1, &size);
  return (span){start, start + size};
}

typedef struct {
  span pool;
  words bounds;
  uint32_t count;
} strings;

static strings read_strings(reader *in) {
  span pool = read_text(in);
  words bounds = read_bounds(in, size_of(pool));
  return (strings){pool, bounds, in->is_damaged ? 0 : bounds.count - 1};
}

static span string_at(const strings *self, uint32_t index) {
  const uint32_t *bounds = self->bounds.at + index;
  return (span){self->pool.start + bounds[0], self->pool.start + bounds[1]};
}

/* A number for each character, in runs. The first 128 runs are single characters. */
typedef struct {
  words starts, values;
} char_table;

static char_table read_char_table(reader *in, uint32_t limit) {
  char_table made;
  made.starts = read_words(in, NONE, 0), made.values = read_words(in, limit, 0);
  require(in, made.starts.count == made.values.count && made.starts.count > 128);
  return made;
}

static inline uint32_t value_of(const char_table *self, uint32_t code) {
  if (code < 128) return self->values.at[code];
  uint32_t run = 128;
  for (uint32_t count = self->starts.count - 128; count > 1; count -= count / 2)
    run += self->starts.at[run + count / 2] <= code ? count / 2 : 0;
  return self->values.at[run];
}

/* Of bytes. Nodes are numbered level by level from the root, 0, so a node's children are a range.
   A value is NONE where no key ends. */
typedef struct {
  span labels;
  words children, values;
} trie;

static trie read_trie(reader *in, uint32_t limit) {
  trie made;
  made.labels = read_text(in);
  uint32_t nodes = size_of(made.labels);
  made.children = read_bounds(in, nodes), made.values = read_words(in, limit, 1);
  require(in, nodes > 0 && made.children.count == nodes + 1 && made.values.count == nodes);
  return made;
}

static inline uint32_t child_of(const trie *self, uint32_t node, uint8_t byte) {
  const uint32_t *range = self->children.at + node;
  const uint8_t *labels = self->labels.start;
  const uint8_t *found = memchr(labels + range[0], byte, range[1] - range[0]);
  return found ? (uint32_t)(found - labels) : NONE;
}

static uint32_t descend(const trie *self, uint32_t node, span key) {
  while (node != NONE && key.start < key.end) node = child_of(self, node, *key.start++);
  return node;
}

static uint32_t look_up(const trie *self, uint32_t node, span key) {
  node = descend(self, node, key);
  return node == NONE ? NONE : self->values.at[node];
}

/* Walks along a text, from one key that starts it to the next longer one. */
typedef struct {
  uint32_t node, value;
  const uint8_t *end;
} prefix;

static inline int next_prefix(const trie *self, prefix *found, const uint8_t *end) {
  uint32_t node = found->node;
  for (const uint8_t *at = found->end; node != NONE && at < end;) {
    node = child_of(self, node, *at++);
    if (node != NONE && self->values.at[node] != NONE)
      return *found = (prefix){node, self->values.at[node], at}, 1;
  }
  return 0;
}

/* Its value is NONE if there is none. */
static prefix longest_prefix(const trie *self, span text) {
  prefix found = {0, NONE, text.start};
  while (next_prefix(self, &found, text.end)) {}
  return found;
}

/* A hash table from two numbers to a third, with linear probing. An empty slot has NONE. */
typedef struct {
  const struct slot {
    uint32_t left, right, value;
  } *slots;
  uint32_t count;
} pair_table;

static pair_table read_pair_table(reader *in, uint32_t limit) {
  pair_table made;
  made.slots = read_array(in, sizeof *made.slots, &made.count);
  int has_room = 0;
  for (uint32_t i = 0; i < made.count; i++) {
    has_room |= made.slots[i].value == NONE;
    require(in, made.slots[i].value < limit || made.slots[i].value == NONE);
  }
  require(in, has_room);
  return made;
}

static inline uint32_t value_of_pair(const pair_table *self, uint32_t left, uint32_t right) {
  uint32_t hash = (left * 0x9e3779b1u ^ right) * 0x85ebca6bu;
  for (uint32_t at = (uint64_t)hash * self->count >> 32;; at = at + 1 < self->count ? at + 1 : 0) {
    const struct slot *slot = &self->slots[at];
    if (slot->value == NONE || (slot->left == left && slot->right == right)) return slot->value;
  }
}

/* A DFA, with a row for each state and a column for each class of characters. The last class is
   the end of the text. An entry is twice the next state, plus 1 if a match ends before this
   character. State 0 is dead, and 1 is the first. */
typedef struct {
  uint32_t width;
  char_table classes;
  words entries;
} automaton;

static automaton read_automaton(reader *in) {
  automaton made;
  uint32_t states = read_number(in);
  made.width = read_number(in);
  require(in, states > 1 && states < NONE / 2 && made.width > 0);
  made.classes = read_char_table(in, made.width), made.entries = read_words(in, 2 * states, 0);
  require(in, made.entries.count == (uint64_t)states * made.width);
  return made;
}

/* Where the match at the start of the text ends. Without a match, that is the start. */
static inline const uint8_t *match(const automaton *self, span text) {
  const uint8_t *end = text.start;
  for (uint32_t state = 1; state;) {
    const uint8_t *at = text.start;
    uint32_t class =
        at < text.end ? value_of(&self->classes, next_char(&text.start, text.end))
                      : self->width - 1;
    uint32_t entry = self->entries.at[state * self->width + class];
    if (entry & 1) end = at;
    state = at < text.end ? entry / 2 : 0;
  }
  return end;
}

/* The first match, or an empty span at the end of the text. */
static inline span search(const automaton *self, span text) {
  for (; text.start < text.end; next_char(&text.start, text.end)) {
    const uint8_t *end = match(self, text);
    if (end > text.start) return (span){text.start, end};
  }
  return text;
}
