// Does the CPU cache pinned memory? C++98, 32-bit clean and CUDA 6.5 calls only, to suit a TK1.
// nvcc -O2 tegra_caching.cu -o tegra_caching && ./tegra_caching
#include <cuda_runtime.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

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

static void report_mapping(const char *kind, const void *pointer) {
  FILE *maps = fopen("/proc/self/maps", "r");
  char line[512];
  while (maps && fgets(line, sizeof line, maps)) {
    unsigned long low, high, address = (unsigned long)pointer;
    char name[256] = "anonymous";
    int fields = sscanf(line, "%lx-%lx %*s %*s %*s %*s %255[^\n]", &low, &high, name);
    if (fields >= 2 && low <= address && address < high) printf("%s mapping: %s\n", kind, name);
  }
  if (maps) fclose(maps);
}

// --- The experiment ---

static void time_cpu_access(const char *kind, uint32_t *array, const std::vector<uint32_t> &links) {
  const size_t count = links.size(), size = count * sizeof(uint32_t), loads = 200000;
  memset(array, 0xff, size);
  double start = now();
  memcpy(array, &links[0], size);
  double written = now();
  uint32_t total = 0, at = 0;
  for (size_t index = 0; index < count; index++) total += array[index];
  double read = now();
  // Each load needs the one before it, so latency cannot be hidden.
  for (size_t load = 0; load < loads; load++) at = ((volatile uint32_t *)array)[at];
  double chased = now();

  uint32_t expected_total = 0, expected_at = 0;
  for (size_t index = 0; index < count; index++) expected_total += links[index];
  for (size_t load = 0; load < loads; load++) expected_at = links[expected_at];
  if (total != expected_total || at != expected_at) {
    fprintf(stderr, "wrong bytes\n");
    exit(1);
  }
  report(kind, " write", size, written - start);
  report(kind, " read", size, read - written);
  printf("%s load: within %lu bytes in %.4e s\n", kind, (unsigned long)size,
         (chased - read) / (double)loads);
}

int main(int argc, char **argv) {
  size_t size = size_that_fits(argc, argv, 64 << 20);
  cudaDeviceProp gpu;
  CHECK(cudaGetDeviceProperties(&gpu, 0));
  const char *opt_in = getenv("PAGELOCKED_MANAGED");
  bool managed = gpu.managedMemory && (gpu.integrated || (opt_in && !strcmp(opt_in, "1")));

  const char *kinds[] = {"pageable", "pinned", "managed"};
  const int kind_count = managed ? 3 : 2;
  void *arrays[] = {malloc(size), NULL, NULL};
  CHECK(cudaHostAlloc(&arrays[1], size, cudaHostAllocDefault));
  if (managed) CHECK(cudaMallocManaged(&arrays[2], size, cudaMemAttachGlobal));
  for (int kind = 0; kind < kind_count; kind++) report_mapping(kinds[kind], arrays[kind]);

// --- Sweeps and bookkeeping ---

  for (size_t part = 16384;; part = std::min(16 * part, size)) {
    // Sattolo's shuffle leaves one random cycle through every element.
    std::vector<uint32_t> links(part / sizeof(uint32_t));
    for (size_t at = 0; at < links.size(); at++) links[at] = (uint32_t)at;
    for (size_t at = links.size() - 1; at > 0; at--)
      std::swap(links[at], links[(size_t)rand() % at]);
    for (int round = 0; round < 3; round++)
      for (int kind = 0; kind < kind_count; kind++)
        time_cpu_access(kinds[kind], (uint32_t *)arrays[kind], links);
    if (part == size) return 0;
  }
}
