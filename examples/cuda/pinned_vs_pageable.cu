// How much faster is a copy from pinned memory than one from pageable memory?
// nvcc -O2 pinned_vs_pageable.cu -o pinned_vs_pageable && ./pinned_vs_pageable
#include <cuda_runtime.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <thread>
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

// For what is not timed, so that it is soon over.
template <typename Work>
static void on_threads(size_t size, Work work) {
  std::vector<std::thread> threads;
  for (size_t at = 0; at < size; at += size / 16) threads.emplace_back(work, at, size / 16);
  for (std::thread &thread : threads) thread.join();
}

static void require_equal(const char *arrived, const std::vector<char> &data) {
  on_threads(data.size(), [&](size_t at, size_t bytes) {
    if (memcmp(arrived + at, &data[at], bytes)) {
      fprintf(stderr, "wrong bytes\n");
      _Exit(1);
    }
  });
}

// --- The experiment ---

// Copies the array in one call, or once over in slices of 4 KiB, 16 KiB and so on.
static void time_copies(const char *kind, const char *what, char *to, const char *from,
                        size_t size, bool whole) {
  size_t part = whole ? size : 4096;
  for (size_t at = 0; at < size; at += part) {
    if (at == 4 * part) part *= 4;
    CHECK(cudaDeviceSynchronize());
    double start = now();
    CHECK(cudaMemcpy(to + at, from + at, part, cudaMemcpyDefault));
    CHECK(cudaDeviceSynchronize());
    report(kind, what, part, now() - start);
  }
}

int main(int argc, char **argv) {
  size_t size = size_that_fits(argc, argv, 1 << 30);
  std::vector<char> data = random_bytes(size), pageable = data;
  char *device, *allocations[5];  // speed differs from one pinned allocation to the next
  CHECK(cudaMalloc(&device, size));
  CHECK(cudaMemcpy(device, data.data(), size, cudaMemcpyDefault));  // warm up
  for (char *&pinned : allocations) CHECK(cudaHostAlloc(&pinned, size, cudaHostAllocDefault));

// --- Sweeps and bookkeeping ---

  for (int turn = 0; turn < 5; turn++) {
    char *pinned = allocations[turn];
    std::vector<char *> hosts = {pinned};
    if (turn % 2) hosts.push_back(pageable.data());
    on_threads(size, [&](size_t at, size_t bytes) { memcpy(pinned + at, &data[at], bytes); });
    for (bool whole : {false, true}) {
      for (char *host : hosts) {
        const char *kind = host == pinned ? "pinned" : "pageable";
        CHECK(cudaMemset(device, 0, size));
        time_copies(kind, " upload", device, host, size, whole);
        on_threads(size, [&](size_t at, size_t bytes) { memset(host + at, 0, bytes); });
        time_copies(kind, " download", host, device, size, whole);
        require_equal(host, data);
      }
    }
  }
}
