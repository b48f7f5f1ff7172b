// What is each call for pinned memory in CUDA C++?
// nvcc -O2 -arch=native libraries.cu -o libraries && ./libraries
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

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

__global__ void add_one(int *array, size_t count) {
  for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x)
    array[at] += 1;
}

__global__ void wait_for(const volatile int *gate) {
  for (int waited_ms = 0; waited_ms < 2000 && !*gate; waited_ms++) __nanosleep(1000000);
}

static void report(const char *effect, bool seen) {
  printf("%s: %s\n", effect, seen ? "true" : "false");
}

static bool driver_knows(void *address) {
  unsigned flags;
  bool known = cudaHostGetFlags(&flags, address) == cudaSuccess;
  cudaGetLastError();  // "no" comes as an error, which must not reach a later check
  return known;
}

static bool is_pinned(const void *address) {
  cudaPointerAttributes attributes;
  CHECK(cudaPointerGetAttributes(&attributes, address));
  return attributes.type == cudaMemoryTypeHost;
}

static double resident() {
  long pages = 0;
  FILE *statm = fopen("/proc/self/statm", "r");
  if (!statm || fscanf(statm, "%*s %ld", &pages) != 1) {
    fprintf(stderr, "It reads Linux's /proc.\n");
    exit(1);
  }
  fclose(statm);
  return (double)pages * (double)sysconf(_SC_PAGESIZE);
}

int main(int argc, char **argv) {
  size_t bytes = argc > 1 ? strtoul(argv[1], NULL, 10) : 1 << 24, count = bytes / sizeof(int);
  if (bytes < 65536 || (bytes & (bytes - 1))) {
    fprintf(stderr, "The size must be a power of two, in bytes, from 65536 up.\n");
    return 1;
  }
  printf("array bytes: %zu\n", bytes);
  std::vector<int> ordinary(count);
  for (int &value : ordinary) value = rand() / 2 + 1;

// --- The experiment ---

  int *host, *result, *gate, *device, *on_gpu;
  CHECK(cudaHostAlloc(&host, bytes, cudaHostAllocDefault));
  CHECK(cudaHostAlloc(&result, bytes, cudaHostAllocDefault));
  report("allocates", driver_knows(host + count - 1));

  CHECK(cudaHostRegister(ordinary.data(), bytes, cudaHostRegisterDefault));
  report("pins in place", driver_knows(&ordinary.back()));
  CHECK(cudaHostUnregister(ordinary.data()));
  report("unpins", !driver_knows(ordinary.data()));

  CHECK(cudaHostGetDevicePointer(&on_gpu, result, 0));
  std::copy(ordinary.begin(), ordinary.end(), result);
  add_one<<<128, 256>>>(on_gpu, count);
  CHECK(cudaGetLastError());
  CHECK(cudaDeviceSynchronize());
  auto one_more = [](int before, int after) { return after == before + 1; };
  report("maps", std::equal(ordinary.begin(), ordinary.end(), result, one_more));

  report("tests", is_pinned(host) && !is_pinned(ordinary.data()));

  // A kernel holds the stream up, so asynchronous calls return with nothing copied.
  cudaStream_t stream;
  CHECK(cudaStreamCreate(&stream));
  CHECK(cudaMalloc(&device, bytes));
  CHECK(cudaHostAlloc(&gate, sizeof *gate, cudaHostAllocDefault));
  std::copy(ordinary.begin(), ordinary.end(), host);
  std::fill_n(result, count, 0);
  *gate = 0;
  wait_for<<<1, 1, 0, stream>>>(gate);
  CHECK(cudaGetLastError());
  CHECK(cudaMemcpyAsync(device, host, bytes, cudaMemcpyDefault, stream));
  CHECK(cudaMemcpyAsync(result, device, bytes, cudaMemcpyDefault, stream));
  bool queued = cudaStreamQuery(stream) == cudaErrorNotReady;
  report("copy returns first", queued && (size_t)std::count(result, result + count, 0) == count);
  *(volatile int *)gate = 1;
  CHECK(cudaStreamSynchronize(stream));
  report("copy arrives", std::equal(ordinary.begin(), ordinary.end(), result));

  double before = resident();
  CHECK(cudaFreeHost(host));

// --- Sweeps and bookkeeping ---

  report("frees", before - resident() > 0.9 * (double)bytes && !driver_knows(host));
}
