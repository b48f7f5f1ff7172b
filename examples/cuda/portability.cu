// Is memory that was pinned in one context pinned in another?
// nvcc -O2 -arch=native portability.cu -o portability && ./portability
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <map>
#include <string>
#include <vector>

#define CHECK(call)                                                       \
  do {                                                                    \
    cudaError_t status = (call);                                          \
    if (status != cudaSuccess) {                                          \
      fprintf(stderr, "%s: %s\n", #call, cudaGetErrorString(status));     \
      exit(1);                                                            \
    }                                                                     \
  } while (0)

// The runtime cannot make a second context. The driver can, and shares its error numbers.
template <typename... Arguments>
static cudaError_t driver(const char *name, Arguments... arguments) {
  void *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return ((cudaError_t(*)(Arguments...))function)(arguments...);
}

static double now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void report(const char *kind, const char *what, size_t bytes, double seconds) {
  printf("%s%s: %lu bytes in %.4e s, %.2f GB/s\n", kind, what, (unsigned long)bytes, seconds,
         (double)bytes / seconds / 1e9);
}

// The size given on the command line, or at most a sixteenth of free GPU memory.
static size_t size_that_fits(int argc, char **argv, size_t wanted) {
  size_t free_bytes, total_bytes;
  CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
  while (wanted > free_bytes / 16) wanted /= 2;
  size_t size = argc > 1 ? strtoul(argv[1], NULL, 10) : wanted;
  if (size < 65536 || (size & (size - 1))) {
    fprintf(stderr, "The size must be a power of two, in bytes, from 65536 up.\n");
    exit(1);
  }
  printf("array bytes: %lu\n", (unsigned long)size);
  return size;
}

static std::vector<char> random_bytes(size_t size) {
  std::vector<char> bytes(size);
  uint64_t state = 1;
  for (size_t at = 0; at < size; at += sizeof state) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    memcpy(&bytes[at], &state, sizeof state);
  }
  return bytes;
}

static void require_equal(const void *arrived, const std::vector<char> &data) {
  if (memcmp(arrived, data.data(), data.size())) {
    fprintf(stderr, "wrong bytes\n");
    exit(1);
  }
}

__global__ void read_last(const char *array, size_t size, char *out) { *out = array[size - 1]; }

static void time_uploads(const char *place, const std::map<std::string, char *> &hosts,
                         const std::vector<char> &data) {
  std::vector<char> arrived(data.size());
  char *device;
  CHECK(cudaMalloc(&device, data.size()));
  for (int round = 0; round < 3; round++) {
    for (auto &host : hosts) {
      CHECK(cudaMemset(device, 0, data.size()));
      CHECK(cudaDeviceSynchronize());
      double start = now();
      CHECK(cudaMemcpy(device, host.second, data.size(), cudaMemcpyHostToDevice));
      CHECK(cudaDeviceSynchronize());
      report(host.first.c_str(), place, data.size(), now() - start);
      CHECK(cudaMemcpy(arrived.data(), device, data.size(), cudaMemcpyDeviceToHost));
      require_equal(arrived.data(), data);
    }
  }
  CHECK(cudaFree(device));
}

// --- The experiment ---

int main(int argc, char **argv) {
  size_t size = size_that_fits(argc, argv, 64 << 20);
  std::vector<char> data = random_bytes(size);
  void *owner;
  CHECK(driver("cuCtxCreate_v2", &owner, 0u, 0));
  std::map<std::string, char *> hosts = {{"pageable", data.data()}};
  CHECK(cudaHostAlloc(&hosts["default"], size, cudaHostAllocDefault));
  CHECK(cudaHostAlloc(&hosts["portable"], size, cudaHostAllocPortable));
  for (const char *kind : {"default", "portable"}) memcpy(hosts[kind], data.data(), size);
  time_uploads(", own context", hosts, data);
  CHECK(driver("cuCtxPopCurrent_v2", &owner));  // back to a context that pinned none of this

  time_uploads(", second context", hosts, data);
  for (const char *kind : {"default", "portable"}) {
    unsigned flags;
    char *out, last = ~data.back();
    CHECK(cudaHostGetFlags(&flags, hosts[kind]));
    CHECK(cudaMalloc(&out, 1));
    CHECK(cudaMemcpy(out, &last, 1, cudaMemcpyHostToDevice));
    read_last<<<1, 1>>>(hosts[kind], size, out);
    CHECK(cudaGetLastError());
    CHECK(cudaMemcpy(&last, out, 1, cudaMemcpyDeviceToHost));
    printf("%s: flags: %u\n", kind, flags);
    printf("%s: kernel reads it: %s\n", kind, last == data.back() ? "true" : "false");
  }

// --- Sweeps and bookkeeping ---

  int gpus;
  CHECK(cudaGetDeviceCount(&gpus));
  if (gpus > 1) {
    CHECK(cudaSetDevice(1));
    time_uploads(", second GPU", hosts, data);
  }

  CHECK(driver("cuCtxDestroy_v2", owner));
  for (const char *kind : {"default", "portable"}) {
    unsigned flags;
    bool pinned = cudaHostGetFlags(&flags, hosts[kind]) == cudaSuccess;
    printf("%s: pinned after destroy: %s\n", kind, pinned ? "true" : "false");
  }
}
