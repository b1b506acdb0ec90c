/* CPU dispatch: chooses among the variants of the kernels, before any of them runs. */
#include "runtime.h"

#include "cpu.h"

#ifndef IG_FEATURES

int ig_choose_variant(ingot_error *error) { return (void)error, 0; }

#else

#ifdef __x86_64__
typedef struct {
  uint32_t eax, ebx, ecx, edx;
} registers;

IG_COLD static registers cpuid(uint32_t leaf, uint32_t subleaf) {
  registers r;
  __asm__ volatile("cpuid" : "=a"(r.eax), "=b"(r.ebx), "=c"(r.ecx), "=d"(r.edx)
                           : "a"(leaf), "c"(subleaf));
  return r;
}

enum { OSXSAVE = 1 << 27, AVX = 1 << 28, AVX512F = 1 << 16 }; /* Bits of CPUID. */
enum { YMM_STATE = 0x06, ZMM_STATE = 0xe0 };                  /* Bits of XCR0. */

IG_COLD static void read_feature_words(uint32_t *words) {
  /* A feature is usable only if the OS also saves its registers on a context switch. */
  uint32_t saved = 0, high;
  words[IG_1_ECX] = cpuid(1, 0).ecx;
  if (words[IG_1_ECX] & OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  if ((saved & YMM_STATE) != YMM_STATE) words[IG_1_ECX] &= ~AVX;
  words[IG_81_ECX] = cpuid(0x80000001, 0).ecx;
  if (cpuid(0, 0).eax < 7) return;
  registers leaf7 = cpuid(7, 0), leaf7_1 = leaf7.eax ? cpuid(7, 1) : (registers){0};
#ifdef __APPLE__
  saved |= ZMM_STATE; /* macOS starts to save them on their first use. */
#endif
  words[IG_7_EBX] = leaf7.ebx & ~((saved & ZMM_STATE) == ZMM_STATE ? 0 : AVX512F);
  words[IG_7_ECX] = leaf7.ecx, words[IG_7_EDX] = leaf7.edx;
  words[IG_71_EAX] = leaf7_1.eax, words[IG_71_EDX] = leaf7_1.edx;
}
#else
#include <sys/auxv.h>

IG_COLD static void read_feature_words(uint32_t *words) {
  words[IG_HWCAP] = getauxval(AT_HWCAP), words[IG_HWCAP2] = getauxval(AT_HWCAP2);
}
#endif

#define POSITION(macro, name, word, bit) word * 32 + bit,
#define NAME(macro, name, word, bit) #name "\0"
static const uint8_t positions[] = {IG_FEATURES(POSITION)};

/* The name of the first of `features` that the processor lacks, or NULL. */
IG_COLD static const char *first_missing(uint32_t features, const uint32_t *words) {
  const char *name = IG_FEATURES(NAME);
  for (size_t i = 0; i < sizeof positions; i++, name += strlen(name) + 1) {
    uint32_t needed = features >> (sizeof positions - 1 - i);
    uint32_t present = words[positions[i] / 32] >> positions[i] % 32;
    if (needed & ~present & 1) return name;
  }
  return NULL;
}

IG_COLD int ig_choose_variant(ingot_error *error) {
  const uint32_t needed[] = {IG_IN_EACH_VARIANT(, features)};
  uint32_t words[IG_CPU_WORDS] = {0};
  read_feature_words(words);
  const char *missing = NULL;
  int variant = IG_VARIANTS - 1;
  while (variant >= 0 && (missing = first_missing(needed[variant], words))) variant--;
  if (missing)
    ig_report(error, INGOT_ERROR_CPU,
              "this processor lacks %s; build the library here, or with --target", missing);
  return variant;
}

#endif
