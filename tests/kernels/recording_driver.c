/* A mock of libcuda under Triton's own C launcher. It runs nothing, and shows each launch to `on_launch`.
   driver_report.py appends the functions that only have to succeed. */
#include <stdint.h>
#include <string.h>

void (*on_launch)(const void *config, void *function, void **parameters);
int unloaded;
static uint64_t loaded;

int cuLaunchKernelEx(const void *config, void *function, void **parameters, void **extra) {
  on_launch(config, function, parameters);
  return 0;
}

/* Every field that Triton chooses ends up in the 128 bytes that the kernel gets. */
int cuTensorMapEncodeTiled(uint64_t *map, int type, uint32_t rank, uint64_t address, const uint64_t *shape,
                           const uint64_t *strides, const uint32_t *box, const uint32_t *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  uint64_t fields[16] = {address, 0, shape[1], shape[0], strides[0], box[1], box[0], type, swizzle, fill};
  memcpy(map, fields, sizeof fields);
  return 0;
}

int cuModuleLoadData(uint64_t *module, const void *image) { *module = ++loaded; return 0; }
int cuModuleGetFunction(uint64_t *function, uint64_t module, const char *name) { *function = module; return 0; }
int cuModuleUnload(uint64_t module) { unloaded++; return 0; }
int cuCtxGetCurrent(uint64_t *context) { *context = 1; return 0; }
int cuPointerGetAttribute(uint64_t *answer, int attribute, uint64_t pointer) { *answer = pointer; return 0; }
/* The two limits that Triton checks: an H100's shared memory, and threads in a program. */
int cuDeviceGetAttribute(int *answer, int attribute, int device) { *answer = 227 * 1024; return 0; }
int cuFuncGetAttribute(int *answer, int attribute, uint64_t function) { *answer = 1024; return 0; }
