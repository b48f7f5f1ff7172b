// How much faster than cudaMemcpy does transfer.c move ordinary memory? Needs transfer.c.
// nvcc -O2 fast_upload.cu transfer.c -ldl -lpthread -o fast_upload && ./fast_upload
#include <cuda_runtime.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <thread>
#include <vector>

#include "transfer.c"  // in C++, only its declarations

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

static void with_transfer(bool upward, char *host, char *device, size_t bytes) {
  transfer_span span = {host, device, bytes, 1, 0, 0};  // one array, as one row
  int error = upward ? transfer_upload(&span, 1, NULL) : transfer_download(&span, 1, NULL);
  if (error) {
    fprintf(stderr, "transfer.c: CUDA's driver gave the error %d\n", error);
    exit(1);
  }
}

static void with_cuda_memcpy(bool upward, char *host, char *device, size_t bytes) {
  CHECK(cudaMemcpy(upward ? device : host, upward ? host : device, bytes, cudaMemcpyDefault));
  CHECK(cudaDeviceSynchronize());  // it may return before the last bytes arrive
}

// --- Sweeps and bookkeeping ---

int main(int argc, char **argv) {
  size_t size = size_that_fits(argc, argv, 1 << 30);
  std::vector<char> data = random_bytes(size), back(size);
  char *device;
  CHECK(cudaMalloc(&device, size));
  with_transfer(true, data.data(), device, size);  // warm up
  for (int turn = 0; turn < 6; turn++) {
    const char *way = turn % 2 ? "cudaMemcpy" : "transfer.c";
    auto copy = turn % 2 ? with_cuda_memcpy : with_transfer;
    CHECK(cudaMemset(device, 0, size));
    on_threads(size, [&](size_t at, size_t bytes) { memset(&back[at], 0, bytes); });
    CHECK(cudaDeviceSynchronize());
    for (bool upward : {true, false}) {
      // Once over the array, in slices that grow to a quarter of it, so that none is in a cache.
      for (size_t at = 0, part = size / 1024; at < size; at += part) {
        if (at == 4 * part) part *= 4;
        double start = now();
        copy(upward, upward ? &data[at] : &back[at], device + at, part);
        report(way, upward ? " upload" : " download", part, now() - start);
      }
    }
    require_equal(back.data(), data);
  }
  return transfer_release();
}
