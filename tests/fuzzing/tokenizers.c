/* The target of tokenizers.py. An input is a byte of flags, the size of a text, that text, and tables. */
#include "ingot.h"

#include "tokenizer.c"

static ingot_tensor vector(void *data, int dtype, int64_t count) {
  return (ingot_tensor){data, dtype, 1, {count}};
}

static void try_text(const struct tokenizer *self, int flags, const uint8_t *bytes, int64_t size) {
  enum { ROOM = 300 };
  int64_t ids[ROOM], count = 0, written;
  uint8_t *own = memcpy(malloc(size), bytes, size), *plain = malloc(size), spelled[ROOM];
  for (int64_t i = 0; i < size; i++) plain[i] = bytes[i] % 5 == 0;
  ingot_tensor text = vector(own, INGOT_UINT8, size), lengths = vector(&size, INGOT_INT64, 1);
  ingot_tensor mask = vector(plain, INGOT_BOOL, size), counts = vector(&count, INGOT_INT64, 1);
  ingot_tensor found = vector(ids, INGOT_INT64, ROOM), out = vector(spelled, INGOT_UINT8, ROOM);
  ingot_error error;
  if (tokenizer_encode(self, &text, &lengths, flags & 1 ? &mask : NULL, ROOM, flags & 2 ? 7 : 0,
                       flags & 4, &found, &counts, &error))
    for (count = 0; count < size; count++) ids[count] = bytes[count] * (1 + (flags >> 5));
  found.shape[0] = count < ROOM ? count : ROOM;
  int failed = tokenizer_decode(self, &found, ROOM, flags & 8, flags & 16, &out, &written, &error);
  if (!failed && written <= ROOM && find_invalid((span){spelled, spelled + written})) abort();
  free(own), free(plain);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  enum { HEAD = 2 + 255 };
  if (size < HEAD) return 0;
  ingot_tensor tables = vector((void *)(data + HEAD), INGOT_UINT8, size - HEAD);
  struct tokenizer *self;
  ingot_error error;
  if (tokenizer_create(&tables, &self, &error)) return 0;
  try_text(self, data[0], data + 2, data[1]);
  tokenizer_destroy(self);
  return 0;
}

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

/* A change of length would spoil every table after it, so most mutants keep theirs. Half of them
   change only the text. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
  if (size < 512 || seed % 32 == 0) return LLVMFuzzerMutate(data, size, most);
  if (seed % 2) LLVMFuzzerMutate(data, 257, 257);
  else LLVMFuzzerMutate(data + seed / 32 % (size - 16), 16, 16);
  return size;
}
