// Can a kernel use pinned memory that was never mapped?
// nvcc -O2 -arch=native uva.cu -o uva && ./uva
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>

#include <algorithm>
#include <vector>

#define CHECK(call)                                                       \
  do {                                                                    \
    cudaError_t status = (call);                                          \
    if (status != cudaSuccess) {                                          \
      fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(status));     \
      exit(1);                                                            \
    }                                                                     \
  } while (0)

const int COUNT = 1 << 18;
const size_t BYTES = COUNT * sizeof(int);  // the calls below take sizes in bytes

// --- The experiment ---

__global__ void add_one(int *array, int delay_ms) {
  for (int waited = 0; waited < delay_ms; waited++) __nanosleep(1000000);
  for (int at = blockIdx.x * blockDim.x + threadIdx.x; at < COUNT; at += gridDim.x * blockDim.x)
    array[at] += 1;
}

static int count_stale(const volatile int *array, const std::vector<int> &data) {
  int stale = 0;
  for (int at = 0; at < COUNT; at++) stale += array[at] != data[at] + 1;
  return stale;
}

static void inspect(const char *way, int *array, const std::vector<int> &data) {
  unsigned flags;
  int *on_device;
  CHECK(cudaHostGetFlags(&flags, array));
  CHECK(cudaHostGetDevicePointer(&on_device, array, 0));
  std::copy(data.begin(), data.end(), array);
  if (on_device == array) add_one<<<64, 256>>>(array, 0);  // otherwise it would fault
  CHECK(cudaGetLastError());
  CHECK(cudaDeviceSynchronize());
  printf("%s: flags: %u\n", way, flags);
  printf("%s: same pointer: %s\n", way, on_device == array ? "true" : "false");
  printf("%s: kernel updates it: %s\n", way, count_stale(array, data) ? "false" : "true");
}

static void report_type(const char *kind, const void *pointer) {
  const char *types[] = {"unknown", "host", "device", "managed"};
  cudaPointerAttributes attributes;
  CHECK(cudaPointerGetAttributes(&attributes, pointer));
  printf("%s pointer type: %s\n", kind, types[attributes.type]);
}

int main() {
  std::vector<int> data(COUNT), pageable(COUNT);
  for (int &value : data) value = rand() / 2 + 1;

  const char *ways[] = {"default", "mapped", "portable", "write-combined"};
  unsigned flags[] = {cudaHostAllocDefault, cudaHostAllocMapped, cudaHostAllocPortable,
                      cudaHostAllocWriteCombined};
  int *arrays[4], *device;
  for (int way = 0; way < 4; way++) {
    CHECK(cudaHostAlloc(&arrays[way], BYTES, flags[way]));
    inspect(ways[way], arrays[way], data);
  }
  CHECK(cudaHostRegister(pageable.data(), BYTES, cudaHostRegisterDefault));
  inspect("registered", pageable.data(), data);
  CHECK(cudaHostUnregister(pageable.data()));

// --- Sweeps and bookkeeping ---

  // The pointer says where the memory is, so one call copies in either direction.
  int *pinned = arrays[0];
  CHECK(cudaMalloc(&device, BYTES));
  report_type("device", device);
  report_type("pinned", pinned);
  report_type("pageable", pageable.data());
  std::copy(data.begin(), data.end(), pinned);
  CHECK(cudaMemset(device, 0, BYTES));
  CHECK(cudaMemcpy(device, pinned, BYTES, cudaMemcpyDefault));
  CHECK(cudaMemcpy(pageable.data(), device, BYTES, cudaMemcpyDefault));
  printf("direction is inferred: %s\n", pageable == data ? "true" : "false");

  add_one<<<64, 256>>>(pinned, 100);
  printf("stale before synchronise: %d\n", count_stale(pinned, data));
  CHECK(cudaDeviceSynchronize());
  printf("stale after synchronise: %d\n", count_stale(pinned, data));
}
