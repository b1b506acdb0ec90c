/* The run-time compilers have no C library. */
#ifndef IG_STDINT_H
#define IG_STDINT_H

typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
#ifdef __LP64__
typedef long int64_t;
typedef unsigned long uint64_t;
#else
typedef long long int64_t;
typedef unsigned long long uint64_t;
#endif

#ifndef INT64_MIN
#define INT64_MIN (-(int64_t)0x7fffffffffffffff - 1)
#endif

#endif
