/* Memory and files, on each kind of system. */
#include "runtime.h"

#if !IG_IS_HOSTED
#elif defined(_WIN32)
#include <windows.h>
#else
#include <errno.h>
#include <fcntl.h>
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
  if (posix_memalign(&memory, is_huge ? huge_page : INGOT_ALIGNMENT, bytes ? bytes : 1))
    return NULL;
#ifdef MADV_HUGEPAGE
  /* Only advice: where it is refused, small pages serve. */
  if (is_huge) madvise(memory, bytes / huge_page * huge_page, MADV_HUGEPAGE);
#endif
  return memory;
#endif
}
#endif

#if IG_IS_HOSTED && defined(__linux__)
IG_COLD void ig_clear(char *memory, size_t bytes) {
  const size_t page = 1 << 16, large = 32 << 20;
  if (bytes >= large) {
    char *first = memory + -(uintptr_t)memory % page;
    size_t whole = (bytes - (first - memory)) / page * page;
    *first = 1; /* An emulator may accept the advice, and ignore it. */
    if (!madvise(first, whole, MADV_DONTNEED) && !*first) {
      madvise(first, whole, MADV_NOHUGEPAGE);
      memset(first + whole, 0, memory + bytes - (first + whole));
      bytes = first - memory;
    }
  }
  memset(memory, 0, bytes);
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

ingot_status ig_load_file(const char *path, ig_file *file, ingot_error *error) {
  (void)file;
  return ig_report(error, INGOT_ERROR_FILE,
                   "cannot open %s: this target has no files; use open_memory", path);
}

void ig_unload_file(const ig_file *file) { (void)file; }

#else
#ifdef _WIN32

typedef HANDLE handle;
#define NO_HANDLE INVALID_HANDLE_VALUE

/* Paths are UTF-8, or failing that in the system's code page. */
static handle open_file(const char *path) {
  wchar_t wide[4096];
  const int room = sizeof wide / sizeof *wide;
  if (!MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, wide, room) &&
      !MultiByteToWideChar(CP_ACP, 0, path, -1, wide, room))
    return NO_HANDLE;
  return CreateFileW(wide, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE, NULL, OPEN_EXISTING,
                     0, NULL);
}

static int64_t size_of_file(handle opened) {
  LARGE_INTEGER size;
  return GetFileSizeEx(opened, &size) ? size.QuadPart : -1;
}

static long read_some(handle opened, char *to, size_t limit) {
  DWORD count;
  return ReadFile(opened, to, limit, &count, NULL) ? (long)count : -1;
}

static void *map_file(handle opened, size_t bytes) {
  HANDLE mapping = CreateFileMappingW(opened, NULL, PAGE_READONLY, 0, 0, NULL);
  if (!mapping) return NULL;
  void *start = MapViewOfFile(mapping, FILE_MAP_READ, 0, 0, bytes);
  DWORD cause = GetLastError();
  CloseHandle(mapping);
  SetLastError(cause);
  return start;
}

static void unmap_file(void *start, size_t bytes) { (void)bytes, UnmapViewOfFile(start); }

static void close_file(handle opened) { CloseHandle(opened); }

static ingot_status report_system_error(const char *path, ingot_error *error) {
  unsigned long cause = GetLastError();
  char reason[128] = "";
  FormatMessageA(FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS |
                 FORMAT_MESSAGE_MAX_WIDTH_MASK, NULL, cause, 0, reason, sizeof reason, NULL);
  return ig_report(error, INGOT_ERROR_FILE, "cannot open %s: %s(error %lu)", path, reason, cause);
}

#else

typedef int handle;
#define NO_HANDLE (-1)

/* Without O_NONBLOCK, the name of a pipe would wait here for ever. */
static handle open_file(const char *path) { return open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); }

/* A folder, a pipe or a device counts as empty. */
static int64_t size_of_file(handle opened) {
  struct stat info;
  return fstat(opened, &info) ? -1 : S_ISREG(info.st_mode) ? info.st_size : 0;
}

static long read_some(handle opened, char *to, size_t limit) {
  long count;
  do count = read(opened, to, limit);
  while (count < 0 && errno == EINTR);
  return count;
}

static void *map_file(handle opened, size_t bytes) {
  void *start = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, opened, 0);
  return start == MAP_FAILED ? NULL : start;
}

static void unmap_file(void *start, size_t bytes) { munmap(start, bytes); }

static void close_file(handle opened) { close(opened); }

static ingot_status report_system_error(const char *path, ingot_error *error) {
  return ig_report(error, INGOT_ERROR_FILE, "cannot open %s: %s", path, strerror(errno));
}

#endif

static ingot_status load_opened(handle opened, const char *path, ig_file *file,
                                ingot_error *error) {
  const size_t magic = sizeof IG_MAGIC - 1, max_read = 1 << 24;
  int64_t size = size_of_file(opened);
  if (size < 0) return report_system_error(path, error);
  if (size < (int64_t)magic) return INGOT_OK; /* Leaves it empty, which the loader refuses. */
  size_t bytes = size;
  if ((int64_t)bytes != size || (!file->is_mapped && !(file->start = ig_allocate(bytes))))
    return ig_report(error, INGOT_ERROR_MEMORY, "out of memory");
  if (file->is_mapped) {
    file->start = map_file(opened, file->bytes = bytes);
    return file->start ? INGOT_OK : report_system_error(path, error);
  }
  while (file->bytes < bytes) {
    size_t left = bytes - file->bytes;
    long count = read_some(opened, file->start + file->bytes,
                           left < max_read ? left : max_read);
    if (count < 0) return report_system_error(path, error);
    file->bytes += count;
    if (!count || (file->bytes >= magic && memcmp(file->start, IG_MAGIC, magic))) break;
  }
  return INGOT_OK;
}

IG_COLD ingot_status ig_load_file(const char *path, ig_file *file, ingot_error *error) {
  handle opened = open_file(path);
  if (opened == NO_HANDLE) return report_system_error(path, error);
  ingot_status status = load_opened(opened, path, file, error);
  close_file(opened);
  return status;
}

IG_COLD void ig_unload_file(const ig_file *file) {
  if (!file->is_mapped) ig_release(file->start);
  else if (file->start) unmap_file(file->start, file->bytes);
}

#endif
