/* Memory, files and the number of processors, on each kind of system. */
#include "runtime.h"

#if !IG_IS_HOSTED
#elif defined(_WIN32)
#include <windows.h>
#else
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

#ifndef IG_EMBEDDED
IG_COLD void *ig_allocate(size_t bytes) {
#ifdef _WIN32
  return _aligned_malloc(bytes ? bytes : 1, INGOT_ALIGNMENT);
#else
  const size_t huge_page = 2 << 20;
  void *memory;
  int is_huge = IG_IS_HOSTED && bytes >= huge_page;
  if (posix_memalign(&memory, is_huge ? huge_page : INGOT_ALIGNMENT, bytes ? bytes : 1)) return NULL;
#ifdef MADV_HUGEPAGE
  /* Only advice: where it is refused, small pages serve. */
  if (is_huge) madvise(memory, bytes / huge_page * huge_page, MADV_HUGEPAGE);
#endif
  return memory;
#endif
}
#endif

#ifdef __wasm__
/* JavaScript has no other way to get memory inside the module. */
#pragma GCC visibility push(default)
void *IG_PUBLIC(allocate)(size_t bytes) { return ig_allocate(bytes); }
void IG_PUBLIC(release)(void *memory) { ig_release(memory); }
#pragma GCC visibility pop
#endif

#if !IG_IS_HOSTED

ingot_status ig_map_file(const char *path, void **start, size_t *bytes, ingot_error *error) {
  (void)start, (void)bytes;
  return ig_report(error, INGOT_ERROR_FILE,
                   "cannot open %s: this target has no files; use open_memory", path);
}

void ig_unmap_file(void *start, size_t bytes) { (void)start, (void)bytes; }

#elif defined(_WIN32)

/* Paths are UTF-8, or failing that in the system's code page. */
IG_COLD ingot_status ig_map_file(const char *path, void **start, size_t *bytes,
                                 ingot_error *error) {
  wchar_t wide[4096];
  const int room = sizeof wide / sizeof *wide;
  HANDLE file = INVALID_HANDLE_VALUE, mapping = NULL;
  if (MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, room) ||
      MultiByteToWideChar(CP_ACP, 0, path, -1, wide, room))
    file = CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING,
                       0, NULL);
  LARGE_INTEGER size = {.QuadPart = -1};
  if (file != INVALID_HANDLE_VALUE && GetFileSizeEx(file, &size) && size.QuadPart > 0)
    mapping = CreateFileMappingW(file, NULL, PAGE_READONLY, 0, 0, NULL);
  *start = mapping ? MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, 0) : NULL;
  *bytes = size.QuadPart;
  unsigned long cause = GetLastError();
  if (mapping) CloseHandle(mapping);
  if (file != INVALID_HANDLE_VALUE) CloseHandle(file);
  if (*start) return INGOT_OK;
  if (!size.QuadPart) return ig_report(error, INGOT_ERROR_FILE, "%s is not an Ingot file", path);
  char reason[128] = "";
  FormatMessageA(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                 FORMAT_MESSAGE_MAX_WIDTH_MASK, NULL, cause, 0, reason, sizeof reason, NULL);
  return ig_report(error, INGOT_ERROR_FILE, "cannot open %s: %s(error %lu)", path, reason, cause);
}

IG_COLD void ig_unmap_file(void *start, size_t bytes) { (void)bytes, UnmapViewOfFile(start); }

#else

IG_COLD ingot_status ig_map_file(const char *path, void **start, size_t *bytes,
                                 ingot_error *error) {
  /* Without O_NONBLOCK, the name of a pipe would wait here for ever. */
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat about;
  *start = MAP_FAILED;
  if (descriptor >= 0 && !fstat(descriptor, &about))
    *start = S_ISREG(about.st_mode) && (*bytes = about.st_size) > 0
                 ? mmap(NULL, *bytes, PROT_READ, MAP_PRIVATE, descriptor, 0)
                 : NULL;
  int cause = errno;
  if (descriptor >= 0) close(descriptor);
  if (*start == MAP_FAILED)
    return ig_report(error, INGOT_ERROR_FILE, "cannot open %s: %s", path, strerror(cause));
  return *start ? INGOT_OK : ig_report(error, INGOT_ERROR_FILE, "%s is not an Ingot file", path);
}

IG_COLD void ig_unmap_file(void *start, size_t bytes) { munmap(start, bytes); }

#endif

#if IG_IS_HOSTED && defined(__linux__)
/* Reads up to two numbers from a file, and returns how many it found. */
IG_COLD static int read_numbers(const char *folder, const char *name, long *first, long *second) {
  char path[640];
  snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  int found = fscanf(file, "%ld %ld", first, second);
  fclose(file);
  return found;
}

IG_COLD static long within_quota(long processors, long quota, long period) {
  if (quota <= 0 || period <= 0) return processors;
  long allowed = (quota + period - 1) / period;
  return allowed < processors ? allowed : processors;
}

IG_COLD static long within_cgroup(long processors) {
  long quota, period, unused;
  if (read_numbers("/cpu", "cpu.cfs_quota_us", &quota, &unused) == 1 &&
      read_numbers("/cpu", "cpu.cfs_period_us", &period, &unused) == 1)
    return within_quota(processors, quota, period);

  /* In version 2, the process's group and each one above it can set a quota. */
  char line[512], group[512] = "";
  FILE *file = fopen("/proc/self/cgroup", "re");
  while (file && fgets(line, sizeof line, file)) sscanf(line, "0::%511[^\n]", group);
  if (file) fclose(file);
  for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
    *end = 0;
    if (read_numbers(group, "cpu.max", &quota, &period) == 2)
      processors = within_quota(processors, quota, period);
  }
  return processors;
}
#endif

IG_COLD int IG_PUBLIC(default_threads)(void) {
#if !IG_IS_HOSTED
  long processors = 1;
#elif defined(_WIN32)
  DWORD_PTR allowed = 1, all;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  long processors = __builtin_popcountll(allowed);
#else
  long processors = sysconf(_SC_NPROCESSORS_ONLN);
#endif
#if IG_IS_HOSTED && defined(__linux__)
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed)) processors = CPU_COUNT(&allowed);
  processors = within_cgroup(processors);
#endif
  return processors < 1 ? 1 : processors > IG_MAX_THREADS ? IG_MAX_THREADS : processors;
}
