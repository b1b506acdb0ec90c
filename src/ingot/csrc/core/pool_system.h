/* Threads, and a monitor (a mutex with a condition variable), on Windows and on POSIX. */
#pragma once

#ifdef _WIN32
#include <errno.h>
#include <windows.h>

typedef HANDLE ig_thread;
typedef struct {
  SRWLOCK lock;
  CONDITION_VARIABLE wake;
} ig_monitor;

#define IG_NEW_MONITOR {SRWLOCK_INIT, CONDITION_VARIABLE_INIT}
#define IG_THREAD_FUNCTION(name, argument) DWORD WINAPI name(void *argument)
#define ig_lock(monitor) AcquireSRWLockExclusive(&(monitor)->lock)
#define ig_unlock(monitor) ReleaseSRWLockExclusive(&(monitor)->lock)
#define ig_wait(monitor) SleepConditionVariableSRW(&(monitor)->wake, &(monitor)->lock, INFINITE, 0)
#define ig_wake_all(monitor) WakeAllConditionVariable(&(monitor)->wake)
#define ig_destroy_monitor(monitor) (void)(monitor)
#define ig_yield SwitchToThread
#define ig_process_id GetCurrentProcessId
#define ig_thread_id GetCurrentThreadId
#define ig_join(thread) WaitForSingleObject(thread, INFINITE), CloseHandle(thread)

static inline int ig_start_thread(ig_thread *thread, IG_THREAD_FUNCTION((*run), ), void *argument) {
  return (*thread = CreateThread(NULL, 0, run, argument, 0, NULL)) ? 0 : EAGAIN;
}

#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <unistd.h>

typedef pthread_t ig_thread;
typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t wake;
} ig_monitor;

#define IG_NEW_MONITOR {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER}
#define IG_THREAD_FUNCTION(name, argument) void *name(void *argument)
#define ig_lock(monitor) pthread_mutex_lock(&(monitor)->lock)
#define ig_unlock(monitor) pthread_mutex_unlock(&(monitor)->lock)
#define ig_wait(monitor) pthread_cond_wait(&(monitor)->wake, &(monitor)->lock)
#define ig_wake_all(monitor) pthread_cond_broadcast(&(monitor)->wake)
#define ig_destroy_monitor(monitor) \
  pthread_cond_destroy(&(monitor)->wake), pthread_mutex_destroy(&(monitor)->lock)
#define ig_yield sched_yield
#define ig_process_id getpid
#define ig_thread_id pthread_self
#define ig_join(thread) pthread_join(thread, NULL)

/* Starts a thread with signals blocked, so that the host program's threads receive them. Faults
   stay unblocked, or they would kill the process without running its handlers. */
static inline int ig_start_thread(ig_thread *thread, IG_THREAD_FUNCTION((*run), ), void *argument) {
  static const unsigned char faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGABRT};
  sigset_t blocked, before;
  sigfillset(&blocked);
  for (unsigned i = 0; i < sizeof faults; i++) sigdelset(&blocked, faults[i]);
  pthread_sigmask(SIG_SETMASK, &blocked, &before);
  int cause = pthread_create(thread, NULL, run, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  return cause;
}

#endif
