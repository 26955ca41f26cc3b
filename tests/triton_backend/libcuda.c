// As much of NVIDIA's driver as Triton needs to load and launch a kernel. A launch goes to `on_launch`, if that is set.
#include <stddef.h>

int (*on_launch)(const void* config, size_t function, void** parameters);
static size_t functions;

int cuLaunchKernelEx(const void* config, size_t function, void** parameters, void** extra) {
  return on_launch ? on_launch(config, function, parameters) : 0;
}

int cuModuleGetFunction(size_t* function, void* module, const char* name) {
  *function = ++functions;
  return 0;
}

int cuModuleLoadData(size_t* module, const void* image) {
  *module = 1;
  return 0;
}

int cuCtxGetCurrent(size_t* context) {
  *context = 1;
  return 0;
}

// One number serves as every limit: enough threads for a program, and enough shared memory.
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = 48 << 10;
  return 0;
}

int cuFuncGetAttribute(int* value, int attribute, void* function) { return cuDeviceGetAttribute(value, attribute, 0); }

int cuGetErrorString(int error, const char** message) {
  *message = "the emulated launch failed";
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return 0;
}

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

int cuModuleUnload(void* module) { return 0; }
