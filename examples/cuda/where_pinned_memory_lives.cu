// Where does pinned memory live, and how does it differ from malloc and mlock?
// nvcc -O2 where_pinned_memory_lives.cu -o where && ./where
#include <cuda_runtime.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <sys/mman.h>
#include <sys/resource.h>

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

static std::map<std::string, long> counters() {
  std::map<std::string, long> values;
  FILE *status = fopen("/proc/self/status", "r");
  char line[512], name[32];
  long kib;
  while (status && fgets(line, sizeof line, status))
    if (sscanf(line, "%31[^:]: %ld", name, &kib) == 2 &&
        (!strcmp(name, "VmRSS") || !strcmp(name, "VmLck") || !strcmp(name, "VmPin")))
      values[std::string(name) + " bytes"] = kib * 1024;
  if (status) fclose(status);
  size_t free_bytes, total_bytes;
  CHECK(cudaMemGetInfo(&free_bytes, &total_bytes));
  values["GPU bytes"] = -(long)free_bytes;
  rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  values["page faults"] = usage.ru_minflt;
  return values;
}

// --- The experiment ---

template <typename Action>
static void watch(const char *step, Action action) {
  auto before = counters();
  action();
  for (auto &after : counters())
    printf("%s: %s: %ld\n", step, after.first.c_str(), after.second - before[after.first]);
}

int main(int argc, char **argv) {
  size_t size = size_that_fits(argc, argv, 256 << 20);
  std::vector<char> data = random_bytes(size), arrived(size);
  char *device, *locked, *pinned;
  bool allowed;
  CHECK(cudaMalloc(&device, size));

  watch("malloc", [&] { locked = (char *)malloc(size); });
  watch("first write", [&] { memcpy(locked, data.data(), size); });
  watch("mlock", [&] { allowed = mlock(locked, size) == 0; });  // bounded by ulimit -l
  watch("cudaHostAlloc", [&] { CHECK(cudaHostAlloc(&pinned, size, cudaHostAllocDefault)); });
  watch("first pinned write", [&] { memcpy(pinned, data.data(), size); });
  printf("mlock allowed: %s\n", allowed ? "true" : "false");
  report_mapping("pinned", pinned);

// --- Sweeps and bookkeeping ---

  std::map<std::string, char *> hosts = {{"pageable", data.data()}, {"pinned", pinned}};
  if (allowed) hosts["mlocked"] = locked;
  for (int round = 0; round < 3; round++) {
    for (auto &host : hosts) {
      CHECK(cudaMemset(device, 0, size));
      CHECK(cudaDeviceSynchronize());
      double start = now();
      CHECK(cudaMemcpy(device, host.second, size, cudaMemcpyHostToDevice));
      CHECK(cudaDeviceSynchronize());
      report(host.first.c_str(), " upload", size, now() - start);
      CHECK(cudaMemcpy(arrived.data(), device, size, cudaMemcpyDeviceToHost));
      require_equal(arrived.data(), data);
    }
  }
  watch("cudaFreeHost", [&] { CHECK(cudaFreeHost(pinned)); });
}
