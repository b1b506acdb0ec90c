/* The three ways to cut a word into tokens: WordPiece, byte-pair encoding and Unigram. */
#pragma once

#include "tables.h"

enum { WORD_PIECE, BYTE_PAIRS, UNIGRAM };
enum { SPECIAL = 1, RAW_BYTE = 2 };            /* The flags of a token. */
enum { FUSES_UNKNOWN = 1, TRIES_WHOLE_WORD = 2 }; /* Those of a vocabulary. */

typedef struct {
  span flags; /* For each token. */
  uint32_t kind, options, unknown, longest_word;
  trie tokens;
  uint32_t continuing; /* The node from which a word's later tokens start. */
  span suffix;         /* What follows a word's last character. */
  words byte_tokens;   /* For each byte, to spell what is unknown; or empty. */
  words merged;        /* The token that each merge gives, best first. */
  pair_table ranks;
  const double *scores; /* For each token, and then for an unknown character. */
} vocabulary;

static vocabulary read_vocabulary(reader *in) {
  vocabulary made = {.flags = read_text(in)};
  uint32_t count = size_of(made.flags), scored;
  made.kind = read_number(in), made.options = read_number(in);
  made.unknown = read_number(in), made.longest_word = read_number(in);
  made.tokens = read_trie(in, count);
  span prefix = read_text(in);
  made.suffix = read_text(in);
  made.byte_tokens = read_words(in, count, 1), made.merged = read_words(in, count, 0);
  made.ranks = read_pair_table(in, made.merged.count);
  made.scores = read_array(in, sizeof *made.scores, &scored);
  require(in, made.kind < UNIGRAM || (made.kind == UNIGRAM && scored == count + 1));
  require(in, made.unknown < count || made.unknown == NONE);
  if (require(in, made.byte_tokens.count == 0 || made.byte_tokens.count == 256))
    made.continuing = descend(&made.tokens, 0, prefix);
  return made;
}

/* The ids of a text, and what it takes to find them. */
typedef struct {
  const vocabulary *known;
  buffer ids, work;
  int is_plain; /* Whether the words in hand may not give special tokens. */
  int lacks_token;
} cutter;

static void emit(cutter *self, uint32_t id) {
  uint32_t *to = extend(&self->ids, 1, sizeof id);
  if (to) *to = id;
  self->lacks_token |= id == NONE;
}

static int is_allowed(const cutter *self, uint32_t id) {
  return id != NONE && !(self->is_plain && self->known->flags.start[id] & SPECIAL);
}

/* Spells a text with the tokens for single bytes, if there is one for each. */
static int emit_bytes(cutter *self, span text) {
  const words *tokens = &self->known->byte_tokens;
  for (const uint8_t *at = text.start; at < text.end; at++)
    if (!tokens->count || tokens->at[*at] == NONE) return 0;
  for (const uint8_t *at = text.start; at < text.end; at++) emit(self, tokens->at[*at]);
  return 1;
}

static void cut_word_pieces(cutter *self, span word) {
  const vocabulary *known = self->known;
  size_t before = self->ids.size, chars = 0;
  for (const uint8_t *at = word.start; at < word.end; at++) chars += (*at & 0xc0) != 0x80;
  for (uint32_t node = 0; chars <= known->longest_word; node = known->continuing) {
    prefix found = {node, NONE, word.start}, best = found;
    while (next_prefix(&known->tokens, &found, word.end))
      if (is_allowed(self, found.value)) best = found;
    if (best.value == NONE) break;
    emit(self, best.value);
    if ((word.start = best.end) == word.end) return;
  }
  self->ids.size = before;
  emit(self, known->unknown);
}

static void emit_chars(cutter *self, span word) {
  const vocabulary *known = self->known;
  int has_unknown = 0; /* As in `tokenizers`, it waits for the next character that is known. */
  for (span one = {word.start, word.start}; one.start < word.end; one.start = one.end) {
    next_char(&one.end, word.end);
    uint32_t node = descend(&known->tokens, one.start > word.start ? known->continuing : 0, one);
    uint32_t id = look_up(&known->tokens, node, one.end == word.end ? known->suffix : (span){0});
    int is_known = is_allowed(self, id);
    if (!is_known && (emit_bytes(self, one) || known->unknown == NONE)) continue;
    if (has_unknown && (is_known || !(known->options & FUSES_UNKNOWN))) emit(self, known->unknown);
    if (is_known) emit(self, id);
    has_unknown = !is_known;
  }
  if (has_unknown) emit(self, known->unknown);
}

/* A word's tokens as a linked list, and a heap of their merges: a rank above a position. */
typedef struct {
  uint32_t *ids, *previous, *next, count;
  uint64_t *heap;
  size_t waiting;
} merger;

static uint32_t rank_at(const vocabulary *known, const merger *m, uint32_t at) {
  int has_pair = at != NONE && m->next[at] < m->count;
  return has_pair ? value_of_pair(&known->ranks, m->ids[at], m->ids[m->next[at]]) : NONE;
}

static void push_merge(const cutter *self, merger *m, uint32_t at) {
  uint32_t rank = rank_at(self->known, m, at);
  if (rank == NONE || !is_allowed(self, self->known->merged.at[rank])) return;
  uint64_t merge = (uint64_t)rank << 32 | at;
  size_t hole = m->waiting++;
  for (; hole > 0 && m->heap[(hole - 1) / 2] > merge; hole = (hole - 1) / 2)
    m->heap[hole] = m->heap[(hole - 1) / 2];
  m->heap[hole] = merge;
}

static uint64_t pop_merge(merger *m) {
  uint64_t best = m->heap[0], last = m->heap[--m->waiting];
  size_t hole = 0;
  for (size_t child; (child = 2 * hole + 1) < m->waiting; hole = child) {
    child += child + 1 < m->waiting && m->heap[child + 1] < m->heap[child];
    if (last <= m->heap[child]) break;
    m->heap[hole] = m->heap[child];
  }
  m->heap[hole] = last;
  return best;
}

static void cut_byte_pairs(cutter *self, span word) {
  const vocabulary *known = self->known;
  uint32_t whole = known->options & TRIES_WHOLE_WORD ? look_up(&known->tokens, 0, word) : NONE;
  if (is_allowed(self, whole)) {
    emit(self, whole);
    return;
  }
  size_t before = self->ids.size;
  emit_chars(self, word);
  merger m = {.count = (self->ids.size - before) / sizeof *m.ids};
  /* A merge takes one entry from the heap and adds two at most. */
  self->work.size = 0;
  if (m.count < 2 || !(m.heap = extend(&self->work, m.count, 3 * sizeof *m.heap))) return;
  m.ids = (uint32_t *)(self->ids.bytes + before);
  m.previous = (uint32_t *)(m.heap + 2 * (size_t)m.count), m.next = m.previous + m.count;
  for (uint32_t at = 0; at < m.count; at++) m.previous[at] = at - 1, m.next[at] = at + 1;
  for (uint32_t at = 0; at + 1 < m.count; at++) push_merge(self, &m, at);
  while (m.waiting) {
    uint64_t merge = pop_merge(&m);
    uint32_t at = (uint32_t)merge, rank = merge >> 32, gone = m.next[at];
    if (rank_at(known, &m, at) != rank) continue;
    m.ids[at] = known->merged.at[rank];
    m.next[at] = m.next[gone], m.next[gone] = NONE;
    if (m.next[at] < m.count) m.previous[m.next[at]] = at;
    push_merge(self, &m, m.previous[at]);
    push_merge(self, &m, at);
  }
  uint32_t kept = 0;
  for (uint32_t at = 0; at < m.count; at = m.next[at]) m.ids[kept++] = m.ids[at];
  self->ids.size = before + kept * sizeof *m.ids;
}

/* The best path that ends at a byte: its score, its last token and where that starts. */
typedef struct {
  double score;
  uint32_t id, start, next;
} path;

static void relax(path *best, uint32_t start, uint32_t end, uint32_t id, double score) {
  score += best[start].score;
  if (best[end].start == NONE || score > best[end].score) best[end] = (path){score, id, start, 0};
}

/* Viterbi's algorithm. */
static void cut_unigrams(cutter *self, span word) {
  const vocabulary *known = self->known;
  uint32_t size = size_of(word);
  self->work.size = 0;
  path *best = extend(&self->work, size + 1, sizeof *best);
  if (!best) return;
  for (uint32_t at = 0; at <= size; at++) best[at] = (path){0, NONE, NONE, 0};
  for (const uint8_t *next = word.start; next < word.end;) {
    prefix found = {0, NONE, next};
    uint32_t start = next - word.start;
    int has_char = 0;
    for (next_char(&next, word.end); next_prefix(&known->tokens, &found, word.end);) {
      if (!is_allowed(self, found.value)) continue;
      relax(best, start, found.end - word.start, found.value, known->scores[found.value]);
      has_char |= found.end == next;
    }
    if (!has_char)
      relax(best, start, next - word.start, known->unknown, known->scores[size_of(known->flags)]);
  }
  for (uint32_t end = size; end > 0; end = best[end].start) best[best[end].start].next = end;
  for (uint32_t start = 0, end; start < size; start = end) {
    uint32_t id = best[end = best[start].next].id;
    if (id == known->unknown) {
      while (end < size && best[best[end].next].id == id) end = best[end].next;
      span run = {word.start + start, word.start + end};
      uint32_t whole = look_up(&known->tokens, 0, run);
      if (is_allowed(self, whole)) id = whole;
      else if (id != NONE && emit_bytes(self, run)) continue;
    }
    emit(self, id);
  }
}

static void cut_word(cutter *self, span word) {
  if (self->known->kind == WORD_PIECE) cut_word_pieces(self, word);
  else if (self->known->kind == BYTE_PAIRS) cut_byte_pairs(self, word);
  else cut_unigrams(self, word);
}
