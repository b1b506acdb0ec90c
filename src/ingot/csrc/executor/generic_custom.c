/* Calls the user's C with arguments that a plan describes, after checking them against the schema.

   The sizes are the number of slots, the number of tensors, and for each slot a count and its
   items. A tensor is its dtype, rank and shape. Numbers and text are their bytes, padded to whole
   words. */
#include "generic_custom.h"

#include "program.h"

/* The count of an argument that is None. NONE - n means that an operand holds the n items. */
enum { NONE = -1 };

static int dtype_of(const ig_slot *slot) {
  return slot->kind == IG_STRING ? IG_UINT8 : __builtin_ctz(slot->dtypes);
}

static int64_t words_for(const ig_slot *slot, int64_t items) {
  return (items * ig_width(dtype_of(slot)) + 7) / 8;
}

/* Checks the tensor described at `word`. Returns the word after it, or NULL if the check fails. */
static const int64_t *check_tensor(const ig_slot *slot, const int64_t *word, const int64_t *end,
                                   const int64_t *first, ig_checker *checker) {
  if (end - word < 2 || (uint64_t)word[0] > IG_FLOAT64 || !(slot->dtypes >> word[0] & 1) ||
      (uint64_t)word[1] > INGOT_MAX_RANK || end - word < 2 + word[1])
    return NULL;
  for (int i = 0; slot->is_like_first && i < 2 + word[1]; i++)
    if (word[i] != first[i]) return NULL;
  int64_t elements = ig_points(word[1], word + 2);
  return ig_touch_dense(checker, word[0], slot->is_written, elements) ? word + 2 + word[1] : NULL;
}

static int check_bytes(const ig_slot *slot, const unsigned char *bytes, int64_t items) {
  if (slot->kind == IG_STRING) return items > 0 && !bytes[items - 1];
  for (int64_t i = 0; dtype_of(slot) == IG_BOOL && i < items; i++)
    if (bytes[i] > 1) return 0;
  return !slot->is_written;
}

int ig_check_custom(const ig_schema *schema, const int64_t *sizes, int64_t count,
                    ig_checker *checker) {
  if (count < 2 || sizes[0] != schema->slot_count) return 0;
  const int64_t *word = sizes + 2, *end = sizes + count, *first = NULL;
  int64_t tensors = 0;
  for (const ig_slot *slot = schema->slots; slot < schema->slots + schema->slot_count; slot++) {
    if (word == end) return 0;
    int64_t items = *word++;
    if (items == NONE) {
      if (!slot->is_optional) return 0;
    } else if (items < NONE) {
      int fits = slot->kind == IG_INSTANCE
                     ? ig_touch_object(checker, slot->objects)
                     : slot->kind == IG_NUMBER &&
                           ig_touch_dense(checker, dtype_of(slot), slot->is_written, NONE - items);
      if (!fits || (items != NONE - 1 && !slot->is_list)) return 0;
    } else if (items > 8 * count || slot->kind == IG_INSTANCE ||
               (items != 1 && !slot->is_list && slot->kind != IG_STRING)) {
      return 0;
    } else if (slot->kind == IG_TENSOR) {
      if (!first && items) first = word;
      for (tensors += items; items > 0; items--)
        if (!(word = check_tensor(slot, word, end, first, checker))) return 0;
    } else {
      if (end - word < words_for(slot, items) || !check_bytes(slot, (const void *)word, items))
        return 0;
      word += words_for(slot, items);
    }
  }
  return word == end && tensors == sizes[1];
}

void ig_divide_custom(const int64_t *sizes, const ig_cpu *cpu, ig_work *work) {
  (void)cpu;
  *work = (ig_work){.units = 1};
  work->scratch = (sizes[1] + 1) * sizeof(ingot_tensor) + sizes[0] * sizeof(ig_argument);
}

int ig_run_custom(const ig_schema *schema, const ig_call *call, void *scratch) {
  ingot_tensor *tensor = scratch;
  ig_argument *arguments = (ig_argument *)(tensor + call->sizes[1] + 1);
  const int64_t *word = call->sizes + 2;
  void *const *operand = call->operands;
  for (int i = 0; i < schema->slot_count; i++) {
    int64_t items = *word++;
    if (items < 0) {
      arguments[i] = (ig_argument){items == NONE ? NULL : *operand++, NONE - items};
    } else if (schema->slots[i].kind == IG_TENSOR) {
      arguments[i] = (ig_argument){tensor, items};
      for (; items > 0; items--, word += 2 + tensor++->rank) {
        *tensor = (ingot_tensor){.data = *operand++, .dtype = word[0], .rank = word[1]};
        __builtin_memcpy(tensor->shape, word + 2, tensor->rank * sizeof *word);
      }
    } else {
      arguments[i] = (ig_argument){(void *)word, items};
      word += words_for(&schema->slots[i], items);
    }
  }
  ingot_error *error = &call->run->failure;
  *error->message = 0;
  int status = schema->function(arguments, error);
  return status ? ig_fail(call, IG_FAULT_CUSTOM, status, 0) : 0;
}
