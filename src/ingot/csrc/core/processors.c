/* The processors that a process may use, by its affinity and its cgroup's quota, and their L2. */
#include "runtime.h"

#if IG_IS_HOSTED && defined(__linux__)
#include <dlfcn.h>
#include <sched.h>
#include <unistd.h>

/* Weak, since an older libc has dlsym in libdl, which OpenMP loads but a model must not need. */
#pragma weak dlsym

/* With OMP_PROC_BIND, OpenMP pins the main thread to its first place as it loads, and later threads
   inherit that. The union of the places is the affinity that the process was given. */
IG_COLD static void undo_openmp_binding(cpu_set_t *allowed) {
  if (!dlsym) return;
  int (*count_places)(void) = dlsym(RTLD_DEFAULT, "omp_get_num_places");
  int (*size_of_place)(int) = dlsym(RTLD_DEFAULT, "omp_get_place_num_procs");
  void (*list_place)(int, int *) = dlsym(RTLD_DEFAULT, "omp_get_place_proc_ids");
  if (!count_places || !size_of_place || !list_place) return;

  cpu_set_t all, place;
  CPU_ZERO(&all);
  int is_bound = 0, members[CPU_SETSIZE];
  for (int number = count_places(); number-- > 0;) {
    int size = size_of_place(number);
    if (size > CPU_SETSIZE) return;
    list_place(number, members);
    CPU_ZERO(&place);
    for (int i = 0; i < size; i++) CPU_SET(members[i], &place);
    is_bound |= CPU_EQUAL(&place, allowed);
    CPU_OR(&all, &all, &place);
  }
  if (is_bound) *allowed = all;
}

IG_COLD static int find_allowed(cpu_set_t *allowed) {
  if (sched_getaffinity(0, sizeof *allowed, allowed)) return 0;
  undo_openmp_binding(allowed);
  return 1;
}

/* Widens this thread's affinity for a moment, since a new thread inherits that of its creator. */
IG_COLD int ig_with_all_processors(int (*start)(void *argument), void *argument) {
  cpu_set_t own, allowed;
  int widens = !sched_getaffinity(0, sizeof own, &own) && find_allowed(&allowed) &&
               !CPU_EQUAL(&own, &allowed) && !sched_setaffinity(0, sizeof allowed, &allowed);
  int result = start(argument);
  if (widens) sched_setaffinity(0, sizeof own, &own);
  return result;
}

/* Reads up to two numbers from a file of a cgroup, and returns how many it found. */
IG_COLD static int read_numbers(const char *hierarchy, const char *group, const char *name,
                                long *first, long *second) {
  char path[640];
  snprintf(path, sizeof path, "/sys/fs/cgroup%s%s/%s", hierarchy, group, name);
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  int found = fscanf(file, "%ld %ld", first, second);
  fclose(file);
  return found;
}

/* A cgroup's quota (v2 or v1) in processors, rounded up; or 0 if it has none. */
IG_COLD static long quota_of(const char *group) {
  long quota, period, unused;
  int is_found = read_numbers("", group, "cpu.max", &quota, &period) == 2 ||
                 (read_numbers("/cpu", group, "cpu.cfs_quota_us", &quota, &unused) == 1 &&
                  read_numbers("/cpu", group, "cpu.cfs_period_us", &period, &unused) == 1);
  return is_found && quota > 0 && period > 0 ? (quota + period - 1) / period : 0;
}

/* Finds the cgroup that limits this process's CPU time. Lines look like "4:cpu,cpuacct:/a/b" in v1,
   and "0::/a/b" in v2. If both are present, v1 has the controller. */
IG_COLD static void find_own_group(char group[512]) {
  char line[640], controllers[96] = ",";
  FILE *file = fopen("/proc/self/cgroup", "re");
  while (file && fgets(line, sizeof line, file)) {
    sscanf(line, "0::%511[^\n]", group);
    if (sscanf(line, "%*d:%90[^:]", controllers + 1) == 1 &&
        strstr(strcat(controllers, ","), ",cpu,")) {
      sscanf(line, "%*d:%*[^:]:%511[^\n]", group);
      break;
    }
  }
  if (file) fclose(file);
}

/* Every ancestor of the process's cgroup can set a quota too. In a container it may be the root. */
IG_COLD static long count_processors(void) {
  cpu_set_t allowed;
  long processors = find_allowed(&allowed) ? CPU_COUNT(&allowed) : sysconf(_SC_NPROCESSORS_ONLN);
  char group[512] = "";
  find_own_group(group);
  for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
    *end = 0;
    long quota = quota_of(group);
    if (quota && quota < processors) processors = quota;
  }
  return processors;
}

#else

int ig_with_all_processors(int (*start)(void *argument), void *argument) { return start(argument); }

#if !IG_IS_HOSTED
static long count_processors(void) { return 1; }
#elif defined(_WIN32)
#include <windows.h>

static long count_processors(void) {
  DWORD_PTR allowed = 1, all;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &all);
  return __builtin_popcountll(allowed);
}
#else
#include <unistd.h>

static long count_processors(void) { return sysconf(_SC_NPROCESSORS_ONLN); }
#endif
#endif

IG_COLD int64_t ig_l2_bytes(void) {
#ifdef IG_L2_BYTES
  return IG_L2_BYTES;
#endif
  const long usual = 512 << 10, least = 128 << 10, most = 2 << 20;
  long bytes = 0;
#if IG_IS_HOSTED && defined(_SC_LEVEL2_CACHE_SIZE)
  bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  /* A larger L2 is shared by several cores. */
  return bytes < least ? usual : bytes > most ? most : bytes;
}

IG_COLD int IG_PUBLIC(default_threads)(void) {
  long processors = count_processors();
  return processors < 1 ? 1 : processors > IG_MAX_THREADS ? IG_MAX_THREADS : processors;
}
