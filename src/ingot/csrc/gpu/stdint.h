/* NVRTC and hiprtc have no C library. */
#ifndef IG_STDINT_H
#define IG_STDINT_H

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;

/* Some versions of hiprtc define these two, and not all alike. */
typedef long long ig_int64;
typedef unsigned long long ig_uint64;
#define int64_t ig_int64
#define uint64_t ig_uint64

#ifndef INT64_MIN
#define INT64_MIN (-(int64_t)0x7fffffffffffffff - 1)
#endif

#endif
