/* Mocks libcuda and libamdhip64, and runs kernels on the emulator. It holds its callers to
   the signatures and the rules of the real ones. An image is the path of a library for the host. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "emulator.h"

enum { INVALID = 1, NO_CONTEXT = 201, NOT_FOUND = 500, FAILED = 719, STREAM = 0x5eed0000, DEVICE = 1 };

static char context;
static _Thread_local int depth, mode, device;

static int launch(void *kernel, const dim3 *shape, int warp, void *stream, void **parameters) {
  if ((size_t)stream != STREAM * 16ull) return INVALID;
  return emulate(kernel, shape, warp, parameters) ? FAILED : 0;
}

static int find(void **function, void *module, const char *name) {
  char symbol[256];
  snprintf(symbol, sizeof symbol, "emulated_%s", name);
  return (*function = dlsym(module, symbol)) ? 0 : NOT_FOUND;
}

int cuInit(unsigned flags) { return flags; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGet(int *found, int ordinal) { return *found = ordinal, ordinal != DEVICE; }
int cuDevicePrimaryCtxRetain(void **found, int on) { return *found = &context, on != DEVICE; }
int cuCtxPushCurrent(void *given) { return depth++, given != &context; }
int cuCtxPopCurrent(void **found) { return *found = &context, !depth--; }

int cuDeviceGetAttribute(int *value, int attribute, int on) {
  *value = attribute == 75 ? 8 : 6;
  return on != DEVICE || (attribute != 75 && attribute != 76);
}

int cuThreadExchangeStreamCaptureMode(int *given) {
  const int before = mode;
  return mode = *given, *given = before, 0;
}

int cuModuleLoadData(void **module, const char *image) {
  return !depth ? NO_CONTEXT : !(*module = dlopen(image, RTLD_NOW));
}

int cuModuleGetFunction(void **function, void *module, const char *name) {
  return find(function, module, name);
}

int cuMemHostAlloc(void **made, size_t size, unsigned flags) {
  *made = aligned_alloc(16, size);
  return !depth ? NO_CONTEXT : flags != 3 || mode != 2;
}

int cuMemHostGetDevicePointer(void **mapped, void *host, unsigned flags) {
  return *mapped = host, flags;
}

int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, void *stream, void **parameters, void **extra) {
  if (depth != 1 || mode || shared || extra) return NO_CONTEXT;
  return launch(kernel, (dim3[]){{gx, gy, gz}, {bx, by, bz}}, 32, stream, parameters);
}

int cuGetProcAddress_v2(const char *name, void **found, int version, size_t flags, int *status) {
  (void)version, (void)flags;
  *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (status) *status = !*found;
  return 0;
}

const char *hipGetErrorString(int status) { return status ? "it failed" : "it did not"; }
int hipGetDevice(int *found) { return *found = device, 0; }
int hipSetDevice(int given) { return device = given, 0; }
int hipRuntimeGetVersion(int *version) { return *version = 60342131, 0; }

int hipModuleLoadData(void **module, const char *image) {
  return device != DEVICE || !(*module = dlopen(image, RTLD_NOW));
}

int hipModuleGetFunction(void **function, void *module, const char *name) {
  return find(function, module, name);
}

int hipHostMalloc(void **made, size_t size, unsigned flags) {
  return *made = aligned_alloc(16, size), !(flags & 2);
}

int hipHostGetDevicePointer(void **mapped, void *host, unsigned flags) {
  return *mapped = host, flags;
}

int hipModuleLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned bx,
                          unsigned by, unsigned bz, unsigned shared, void *stream,
                          void **parameters, void **extra) {
  if (device != DEVICE || shared || extra) return INVALID;
  return launch(kernel, (dim3[]){{gx, gy, gz}, {bx, by, bz}}, 64, stream, parameters);
}
