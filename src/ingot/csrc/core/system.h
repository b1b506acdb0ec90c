/* The parts of the C library that the core uses. Include this before any system header. */
#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* For sched_getaffinity and MADV_HUGEPAGE. */
#endif

#include <stdarg.h>
#include <stddef.h>

#include "names.h"

/* Whether there are files and threads. */
#if defined(IG_EMBEDDED) || defined(__wasm__)
#define IG_IS_HOSTED 0
#else
#define IG_IS_HOSTED 1
#endif

/* Gives memory that is aligned to INGOT_ALIGNMENT, or NULL. */
#define ig_allocate IG_LINK_NAME(allocate)
void *ig_allocate(size_t bytes);

/* Zeroes a part of that. Much of it, such as a KV cache, then takes memory only once it is used. */
#if IG_IS_HOSTED && defined(__linux__)
#define ig_clear IG_LINK_NAME(clear)
void ig_clear(char *memory, size_t bytes);
#else
#define ig_clear(memory, bytes) memset(memory, 0, bytes)
#endif

#ifndef IG_EMBEDDED

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#define ig_release _aligned_free
#else
#define ig_release free
#endif

#else /* Freestanding C must provide the first four. embedded.c has the others. */

#define memcpy __builtin_memcpy
#define memmove __builtin_memmove
#define memset __builtin_memset
#define memcmp __builtin_memcmp

#define ig_release free
#define malloc ig_allocate
#define calloc IG_LINK_NAME(calloc)
#define free IG_LINK_NAME(free)
#define strlen IG_LINK_NAME(strlen)
#define strcmp IG_LINK_NAME(strcmp)
#define strstr IG_LINK_NAME(strstr)
#define strcpy(to, from) memcpy(to, from, strlen(from) + 1)
#define strcat(to, from) strcpy((to) + strlen(to), from)
#define vsnprintf IG_LINK_NAME(vsnprintf)
#define snprintf IG_LINK_NAME(snprintf)

void *calloc(size_t count, size_t size);
void free(void *memory);
size_t strlen(const char *text);
int strcmp(const char *left, const char *right);
const char *strstr(const char *text, const char *part);
int vsnprintf(char *text, size_t room, const char *format, va_list values);
int snprintf(char *text, size_t room, const char *format, ...);

#endif
