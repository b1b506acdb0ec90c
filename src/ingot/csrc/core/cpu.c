/* Chooses among the variants of the kernels, before any of them runs. */
#include "runtime.h"

#include "cpu.h"

#ifndef IG_FEATURES

int ig_choose_variant(ingot_error *error) { return (void)error, 0; }

#else

#ifdef __x86_64__
typedef struct {
  uint32_t eax, ebx, ecx, edx;
} registers;

IG_COLD static registers cpuid(uint32_t leaf, uint32_t part) {
  registers r;
  __asm__ volatile("cpuid" : "=a"(r.eax), "=b"(r.ebx), "=c"(r.ecx), "=d"(r.edx)
                           : "a"(leaf), "c"(part));
  return r;
}

IG_COLD static void read_words(uint32_t *words) {
  /* The system must also save the wide registers when it switches threads. */
  uint32_t saved = 0, high;
  words[IG_1_ECX] = cpuid(1, 0).ecx;
  if (words[IG_1_ECX] >> 27 & 1) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  if ((saved & 6) != 6) words[IG_1_ECX] &= ~(1u << 28);
  words[IG_81_ECX] = cpuid(0x80000001, 0).ecx;
  if (cpuid(0, 0).eax < 7) return;
  registers seventh = cpuid(7, 0), more = seventh.eax ? cpuid(7, 1) : (registers){0};
#ifdef __APPLE__
  saved |= 0xe0; /* It starts to do so on their first use. */
#endif
  words[IG_7_EBX] = seventh.ebx & ~((saved & 0xe0) == 0xe0 ? 0 : 1u << 16);
  words[IG_7_ECX] = seventh.ecx, words[IG_7_EDX] = seventh.edx;
  words[IG_71_EAX] = more.eax, words[IG_71_EDX] = more.edx;
}
#else
#include <sys/auxv.h>

IG_COLD static void read_words(uint32_t *words) {
  words[IG_HWCAP] = getauxval(AT_HWCAP), words[IG_HWCAP2] = getauxval(AT_HWCAP2);
}
#endif

#define PLACE(macro, name, word, bit) word * 32 + bit,
#define NAME(macro, name, word, bit) #name "\0"
static const uint8_t places[] = {IG_FEATURES(PLACE)};

/* The name of the first of these features that the processor lacks, or NULL. */
IG_COLD static const char *first_missing(uint32_t features, const uint32_t *words) {
  const char *name = IG_FEATURES(NAME);
  for (size_t i = 0; i < sizeof places; i++, name += strlen(name) + 1)
    if (features >> (sizeof places - 1 - i) & ~(words[places[i] / 32] >> places[i] % 32) & 1)
      return name;
  return NULL;
}

IG_COLD int ig_choose_variant(ingot_error *error) {
  const uint32_t needed[] = {IG_IN_EACH_VARIANT(, features)};
  uint32_t words[IG_CPU_WORDS] = {0};
  read_words(words);
  const char *missing = NULL;
  int variant = IG_VARIANTS - 1;
  while (variant >= 0 && (missing = first_missing(needed[variant], words))) variant--;
  if (missing)
    ig_report(error, INGOT_ERROR_CPU,
              "this processor lacks %s; build the library here, or with --target", missing);
  return variant;
}

#endif
