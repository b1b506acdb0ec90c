/* The support code of generated GPU kernels. `dialect.h` is cuda.h or hip.h. The compiler's options
   define IG_WARP and IG_BLOCK, the threads in a warp and in a block. */
#ifndef IG_GPU_H
#define IG_GPU_H

#include "dialect.h"

#include "scalar.h"

/* Asking for an occupancy of just one block lets the compiler give each thread more registers. */
#ifdef IG_ALL_REGISTERS
#define IG_KERNEL extern "C" __global__ void __launch_bounds__(IG_BLOCK, 1)
#else
#define IG_KERNEL extern "C" __global__ void __launch_bounds__(IG_BLOCK)
#endif

#define IG_INLINE static inline __attribute__((always_inline))

template <class To, class From> IG_INLINE To ig_same_bits(From value) {
  To result = To();
  memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

#define IG_REINTERPRET(from, to, value) ig_same_bits<to, from>(value)

/* Arithmetic in 64 bits is slow here, so these keep the width of their operands. */

template <class A, class B> IG_INLINE auto ig_smaller(A a, B b) -> decltype(a + b) {
  return a < b ? a : b;
}

template <class A, class B> IG_INLINE auto ig_larger(A a, B b) -> decltype(a + b) {
  return a > b ? a : b;
}

template <class A, class B> IG_INLINE auto ig_floor_div(A a, B b) -> decltype(a + b) {
  return a / b - (a % b < 0);
}

/* Memory. The compiler takes the read-only path by itself, for a pointer that is restricted. */

template <int BYTES> struct ig_bytes;
template <> struct ig_bytes<1> { typedef unsigned char type; };
template <> struct ig_bytes<2> { typedef unsigned short type; };
template <> struct ig_bytes<4> { typedef unsigned type; };
template <> struct ig_bytes<8> { typedef unsigned long long type; };
template <> struct ig_bytes<16> { typedef uint4 type; };

template <int COUNT, class T> IG_INLINE void ig_load(T *local, const T *memory) {
  typedef typename ig_bytes<COUNT * sizeof(T)>::type Wide;
  const Wide wide = *(const Wide *)memory;
  memcpy(local, &wide, sizeof wide);
}

template <int COUNT, class T> IG_INLINE void ig_store(T *memory, const T *local) {
  typedef typename ig_bytes<COUNT * sizeof(T)>::type Wide;
  Wide wide;
  memcpy(&wide, local, sizeof wide);
  *(Wide *)memory = wide;
}

template <class T> IG_INLINE T ig_read(const T *memory) {
  T element;
  ig_load<1>(&element, memory);
  return element;
}

/* Atomic updates, for a scatter whose indices may collide. */

IG_INLINE void ig_add(float *place, float value) { atomicAdd(place, value); }

IG_INLINE void ig_add(double *place, double value) { atomicAdd(place, value); }

template <class T> IG_INLINE void ig_add(T *place, T value) {
  typedef typename ig_bytes<sizeof(T)>::type Word;
  atomicAdd((Word *)place, (Word)value);
}

/* A compare-and-swap loop. A narrow element is swapped along with the word that holds it, which is
   safe because buffers end at a whole word. */
template <class T, class V, class F> IG_INLINE void ig_update(T *place, V value, F combine) {
  typedef typename ig_bytes<sizeof(T)>::type Bits;
  typedef typename ig_bytes<sizeof(T) == 8 ? 8 : 4>::type Word;
  const int offset = (int)((unsigned long long)place % sizeof(Word)), shift = 8 * offset;
  Word *word = (Word *)((char *)place - offset), seen = *(volatile Word *)word, before;
  do {
    before = seen;
    const Bits old = (Bits)(before >> shift);
    const Bits next = ig_same_bits<Bits>((T)combine(ig_same_bits<T>(old), value));
    if (next == old) return;
    seen = atomicCAS(word, before, before ^ (Word)(Bits)(old ^ next) << shift);
  } while (seen != before);
}

/* Faults. A kernel carries on after one, since other threads may wait for it at a barrier. */

/* A fault record lies in pinned host memory, and is written in one access. It holds the value in 64
   bits, the limit in 40, and the site, which is never 0, in 24. */
typedef uint4 ig_fault;

IG_INLINE void ig_fail(ig_fault *fault, int site, int64_t value, int64_t limit) {
  const uint64_t words[2] = {(uint64_t)value, (uint64_t)site << 40 | (limit & 0xffffffffff)};
  ig_store<2>((uint64_t *)fault, words);
}

/* Returns an index's position on an axis of size `limit`, or records a fault and returns -1. */
IG_INLINE int64_t ig_locate(int64_t index, int64_t limit, int wraps, ig_fault *fault, int site) {
  const int64_t position = wraps && index < 0 ? index + limit : index;
  if ((uint64_t)position < (uint64_t)limit) return position;
  ig_fail(fault, site, index, limit);
  return -1;
}

template <class T> IG_INLINE T ig_nonzero(T value, ig_fault *fault, int site) {
  if (value) return value;
  ig_fail(fault, site, 0, 0);
  return 1;
}

/* Reductions and scans across a team of threads. */

template <class T> IG_INLINE T ig_shuffle(T value, int distance) {
  const uint64_t bits = ig_same_bits<uint64_t>(value);
  uint64_t other = ig_exchange((unsigned)bits, distance);
  if (sizeof(T) == 8) other |= (uint64_t)ig_exchange((unsigned)(bits >> 32), distance) << 32;
  return ig_same_bits<T>(other);
}

/* One array of shared memory serves all the reductions of a kernel. */
IG_INLINE void *ig_shared_slots() {
  __shared__ uint64_t slots[IG_BLOCK];
  return slots;
}

template <class T> struct ig_combined {
  T own; /* The inclusive scan: this member and those before it. */
  T all; /* The reduction, with the same bits for every member. */
};

/* Combines a value from each of the SIZE members of a team, whose threads are SPACING apart: within
   a warp by shuffles, and then through shared memory. Every thread of the block must call it. */
template <int SIZE, int SPACING, class T, class F>
IG_INLINE ig_combined<T> ig_in_team(T value, F combine) {
  const int IN_WARP = SPACING >= IG_WARP ? 1 : IG_WARP / SPACING < SIZE ? IG_WARP / SPACING : SIZE;
  const int thread = threadIdx.x, member = thread / SPACING % SIZE;
  T own = value, all = value;
#pragma unroll
  for (int bit = 1; bit < IN_WARP; bit *= 2) {
    const T other = ig_shuffle(all, bit * SPACING);
    const bool is_upper = member & bit;
    if (is_upper) own = combine(other, own);
    all = combine(is_upper ? other : all, is_upper ? all : other);
  }
  if (IN_WARP < SIZE) {
    T *slots = (T *)ig_shared_slots();
    slots[thread] = all;
    __syncthreads();
    slots += thread - member * SPACING;
    all = slots[0];
#pragma unroll
    for (int next = IN_WARP; next < SIZE; next += IN_WARP) {
      if (member / IN_WARP == next / IN_WARP) own = combine(all, own);
      all = combine(all, slots[next * SPACING]);
    }
    __syncthreads();
  }
  return {own, all};
}

#endif
