// Copies between ordinary memory and a GPU at close to the speed of pinned memory.
//
// CUDA passes ordinary memory through a pinned buffer on one core. Here, threads share that work.
// The bytes of a transfer are laid end to end, and pass through a ring of pinned slots. Any thread
// copies the next small piece between the host and the ring. Only the caller talks to the driver,
// and hands it a batch of pieces at a time.
//
// From Pagelocked, MIT licence. C11, for Linux. It finds the driver when it runs, so it builds
// without CUDA:  cc -O2 -c transfer.c, then link with -ldl -lpthread.
// Included in C++, or after #define TRANSFER_DECLARATIONS_ONLY, it is its own header.
#if !defined _GNU_SOURCE && !defined TRANSFER_DECLARATIONS_ONLY
#define _GNU_SOURCE
#endif
#include <stddef.h>

// Rows of bytes to move. A contiguous array is one row, and its pitches are not read.
typedef struct {
  void *host, *device;
  size_t row_bytes, rows;
  ptrdiff_t host_pitch, device_pitch;  // from the start of one row to the start of the next
} transfer_span;

// Zero in every field, or a null pointer, gives the defaults.
typedef struct {
  void *stream;
  int use_stream;      // wait for `stream` and copy on it; otherwise wait for the whole context
  int threads;         // counting the caller; by default one for each core, within a limit
  int pause_after_ms;  // then return TRANSFER_PAUSED; the same arguments carry on from there
  int refusal;         // set to CUDA's error if no memory could be pinned, and copies were plain
  size_t moved;        // how far a paused transfer has come
} transfer_options;

enum { TRANSFER_PAUSED = -1 };

#ifdef __cplusplus
extern "C" {
#endif
// Each returns 0 or a CUresult. Whatever it returns, nothing is still being copied.
int transfer_upload(const transfer_span *spans, size_t count, transfer_options *options);
int transfer_download(const transfer_span *spans, size_t count, transfer_options *options);
int transfer_release(void);  // frees the ring and stops the threads, until they are next needed
#ifdef __cplusplus
}
#endif

#if !defined __cplusplus && !defined TRANSFER_DECLARATIONS_ONLY
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#include <emmintrin.h>
#endif

enum {
  KiB = 1 << 10,
  MiB = 1 << 20,
  HUGE_PAGE = 2 * MiB,
  PLAIN_UP = 16 * KiB,  // up to these sizes, the driver's own staging is as quick
  PLAIN_DOWN = 128 * KiB,

  SLOT = 4 * MiB,
  CACHED_SLOTS = 4,  // for an upload through the shared cache, which must hold them
  USUAL_SLOTS = 8,   // more than the cores' own caches hold, which the GPU is slow to reach into
  MOST_SLOTS = 12,   // for a new array, whose pieces are huge pages

  SMALLEST_PIECE = 32 * KiB,
  LARGEST_PIECE = 256 * KiB,
  MOST_PIECES = 2048,  // at least what the ring holds
  SMALLEST_BATCH = 512 * KiB,
  MOST_BATCHES = 8,

  BYTES_PER_THREAD = 64 * KiB,
  UPLOAD_THREADS = 14,
  DOWNLOAD_THREADS = 12,
  MOST_THREADS = 16,   // for a new array, whose page faults are more work to share
  AWAKE_NS = 1000000,  // after its last piece, since waking costs more than a small copy does
};

// --- The driver ---

enum { INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, NOT_READY = 600 };
enum { HOST_MEMORY = 1, UNIFIED_MEMORY = 4, PORTABLE = 1, UNTIMED = 2, LAST_DEFAULT_STREAM = 2 };

typedef struct {
  size_t x, y;
  unsigned kind;
  void *host, *device, *array;
  size_t pitch;
} copy_end;
typedef struct {
  copy_end from, to;
  size_t row_bytes, rows;
} copy_of_rows;  // CUDA_MEMCPY2D

#define DRIVER_CALLS(X)                                                \
  X(cuCtxPopCurrent, _v2, void **)                                     \
  X(cuCtxPushCurrent, _v2, void *)                                     \
  X(cuCtxSynchronize, , void)                                          \
  X(cuDevicePrimaryCtxRelease, _v2, int)                               \
  X(cuDevicePrimaryCtxRetain, , void **, int)                          \
  X(cuEventCreate, , void **, unsigned)                                \
  X(cuEventDestroy, _v2, void *)                                       \
  X(cuEventQuery, , void *)                                            \
  X(cuEventRecord, , void *, void *)                                   \
  X(cuMemFreeHost, , void *)                                           \
  X(cuMemHostAlloc, , void **, size_t, unsigned)                       \
  X(cuMemHostRegister, _v2, void *, size_t, unsigned)                  \
  X(cuMemHostUnregister, , void *)                                     \
  X(cuMemcpy2DAsync, _v2, const copy_of_rows *, void *)                \
  X(cuMemcpyAsync, , void *, const void *, size_t, void *)             \
  X(cuPointerGetAttributes, , unsigned, int *, void **, const void *)  \
  X(cuStreamGetCtx, , void *, void **)                                 \
  X(cuStreamSynchronize, , void *)
#define DECLARE(name, version, ...) static int (*name)(__VA_ARGS__);
DRIVER_CALLS(DECLARE)
static bool has_driver, has_cldemote;

#define TRY(call)                \
  do {                           \
    int failure = (call);        \
    if (failure) return failure; \
  } while (0)

static int first_error(int earlier, int later) { return earlier ? earlier : later; }
static size_t min(size_t one, size_t other) { return one < other ? one : other; }
static size_t max(size_t one, size_t other) { return one > other ? one : other; }

// What CUDA knows of an address. For ordinary memory, `kind` is 0.
typedef struct {
  void *context;  // null for memory from a pool, which belongs to a GPU
  unsigned kind;
  int gpu;
  uint64_t id;
  uintptr_t start;
  size_t size;
} allocation;

static int look_up(const void *address, allocation *found) {
  *found = (allocation){0};
  int names[] = {1, 2, 9, 7, 11, 12};  // the CUpointer_attribute of each field
  void *fields[] = {&found->context, &found->kind,  &found->gpu,
                    &found->id,      &found->start, &found->size};
  return cuPointerGetAttributes(6, names, fields, address);
}

// How many bytes from here on are pinned in one range. One driver copy cannot span two.
static int pinned_reach(const void *host, size_t *reach) {
  allocation pinned;
  TRY(look_up(host, &pinned));
  uintptr_t address = (uintptr_t)host;
  if (pinned.kind == HOST_MEMORY && address - pinned.start >= pinned.size) {
    int device_pointer = 3;  // as on WSL, the GPU knows this range by other addresses
    TRY(cuPointerGetAttributes(1, &device_pointer, (void *[]){&address}, host));
  }
  bool inside = pinned.kind == HOST_MEMORY && address - pinned.start < pinned.size;
  *reach = inside ? pinned.start + pinned.size - address : 0;
  return 0;
}

// --- A job: neighbouring spans that are on one GPU, and all pinned or all not ---

typedef struct {
  const transfer_span *span;
  size_t offset, size;  // within the span's bytes
  size_t position;      // among the job's bytes, with padding
  bool joins_previous;  // on the GPU it follows the part before, in the same allocation
} part;

typedef struct {
  bool upward, pinned;
  part *parts;
  size_t count, bytes;
  void *stream;
  uint64_t deadline, first_piece;
  size_t piece, ring;  // in bytes
  char *slots[MOST_SLOTS];
  bool through_cache;
} job;

static size_t bytes_of(const transfer_span *span) { return span->row_bytes * span->rows; }

static bool is_packed(const transfer_span *span, ptrdiff_t pitch) {
  return span->rows == 1 || pitch == (ptrdiff_t)span->row_bytes;
}

static char *address_of(void *start, ptrdiff_t pitch, const transfer_span *span, size_t offset) {
  return (char *)start + (ptrdiff_t)(offset / span->row_bytes) * pitch + offset % span->row_bytes;
}

static const part *part_at(const job *job, size_t position) {
  size_t low = 0, high = job->count;  // finds the first part that ends after the position
  while (low < high) {
    size_t middle = (low + high) / 2;
    if (job->parts[middle].position + job->parts[middle].size <= position) low = middle + 1;
    else high = middle;
  }
  return &job->parts[low];
}

// Hands the driver some of a span's bytes, with `slot` as their host end if it is given.
static int queue_copy(const job *job, const transfer_span *span, size_t offset, size_t size,
                      char *slot) {
  ptrdiff_t row = (ptrdiff_t)span->row_bytes, host_pitch = slot ? row : span->host_pitch;
  bool packed = is_packed(span, host_pitch) && is_packed(span, span->device_pitch);
  bool fits_2d = row <= host_pitch && host_pitch <= INT_MAX && row <= span->device_pitch &&
                 span->device_pitch <= INT_MAX;
  for (size_t done = 0, width, rows; done < size; done += width * rows) {
    char *host = slot ? slot + done : address_of(span->host, host_pitch, span, offset + done);
    char *device = address_of(span->device, span->device_pitch, span, offset + done);
    size_t rest_of_row = span->row_bytes - (offset + done) % span->row_bytes;
    width = packed ? size : min(size - done, rest_of_row);
    rows = fits_2d && width == span->row_bytes ? (size - done) / width : 1;
    size_t reach = 0;  // with no ring, these may be rows that are only partly pinned
    if (!slot && !packed && !job->pinned) TRY(pinned_reach(host, &reach));
    if (reach && (rows - 1) * (size_t)host_pitch + width > reach)
      width = min(width, reach), rows = 1;
    if (rows == 1) {
      TRY(cuMemcpyAsync(job->upward ? device : host, job->upward ? host : device, width,
                        job->stream));
      continue;
    }
    copy_end here = {.kind = HOST_MEMORY, .host = host, .pitch = (size_t)host_pitch};
    copy_end there = {.kind = UNIFIED_MEMORY, .device = device};
    there.pitch = (size_t)span->device_pitch;
    copy_of_rows copy = {job->upward ? here : there, job->upward ? there : here, width, rows};
    TRY(cuMemcpy2DAsync(&copy, job->stream));
  }
  return 0;
}

// --- The threads ---

// Pieces are numbered on from one job to the next, so a late thread cannot take an old one.
static struct {
  _Alignas(128) _Atomic uint64_t next;   // the first piece that no thread has taken
  _Alignas(128) _Atomic uint64_t limit;  // the first that may not be taken yet
  const job *job;
  _Alignas(128) _Atomic uint64_t finished[MOST_PIECES];  // a piece's number, plus one
  _Alignas(128) atomic_uint asleep, wanted;              // a bit for each worker
  atomic_bool has_job, stopping;
  size_t workers;
  pthread_t threads[MOST_THREADS];
  sem_t alarms[MOST_THREADS];
} pool;

static struct {
  char *mapping;
  int refusal;
  size_t next_slot;
  struct {
    char *memory;
    uint64_t id;
    bool is_allocated;  // by CUDA, where registering is forbidden
  } slots[MOST_SLOTS];
} ring;

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;  // whose job has the pool and the ring

static uint64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static void spin_a_moment(void) {
#ifdef __x86_64__
  for (int i = 0; i < 16; i++) _mm_pause();
#endif
}

// Yielding lets a thread with work to do have the core, when there are too few.
static void wait_a_moment(void) {
  spin_a_moment();
  sched_yield();
}

#ifdef __x86_64__
// The GPU is slow to read a line from a core's own cache. So the line goes either straight to
// RAM, or to the shared cache, which spares the RAM two passes but takes more of a core's time.
static inline void copy_line(char *to, const char *from, bool through_cache) {
  const __m128i *in = (const void *)from;
  __m128i *out = (void *)to;
  __m128i a = _mm_loadu_si128(in), b = _mm_loadu_si128(in + 1);  // with stores between the loads,
  __m128i c = _mm_loadu_si128(in + 2), d = _mm_loadu_si128(in + 3);  // some offsets would crawl
  __asm__("prefetcht1 1024(%0)" ::"r"(from));
  if (through_cache) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d;
    __asm__("prefetchw 512(%0); cldemote -512(%0)" ::"r"(to));
  } else {
    _mm_stream_si128(out, a), _mm_stream_si128(out + 1, b);
    _mm_stream_si128(out + 2, c), _mm_stream_si128(out + 3, d);
  }
}
#endif

static void copy_bytes(char *to, const char *from, size_t size, bool through_cache) {
  size_t done = 0;
#ifdef __x86_64__
  if (size >= 4 * KiB) {  // in four lanes, which keep more reads in flight than one
    size_t head = -(uintptr_t)to % 64, lane = (size - head) / 256 * 64;
    memcpy(to, from, head);
    for (size_t line = head; line < head + lane; line += 64)
      for (size_t at = line; at < line + 4 * lane; at += lane)
        copy_line(to + at, from + at, through_cache);
    done = head + 4 * lane;
  }
#endif
  (void)through_cache;
  memcpy(to + done, from + done, size - done);
}

static char *in_ring(const job *job, size_t position) {
  return job->slots[position % job->ring / SLOT] + position % SLOT;
}

// False if there is none to take.
static bool copy_next_piece(void) {
  uint64_t piece = pool.next;
  do {
    if (piece >= pool.limit) return false;
  } while (!atomic_compare_exchange_weak(&pool.next, &piece, piece + 1));
  const job *job = pool.job;
  size_t start = (piece - job->first_piece) * job->piece, stop = start + job->piece;
  const part *end = job->parts + job->count;
  for (const part *each = part_at(job, start); each < end && each->position < stop; each++) {
    const transfer_span *span = each->span;
    size_t at = max(start, each->position), last = min(stop, each->position + each->size);
    for (size_t size; at < last; at += size) {
      size_t offset = each->offset + at - each->position;
      char *host = address_of(span->host, span->host_pitch, span, offset);
      size = min(min(last - at, LARGEST_PIECE), span->row_bytes - offset % span->row_bytes);
      if (job->upward) copy_bytes(in_ring(job, at), host, size, job->through_cache);
      else if (job->piece != HUGE_PAGE) copy_bytes(host, in_ring(job, at), size, false);
      else memcpy(host, in_ring(job, at), size);  // Linux has just cleared it, in this core's cache
    }
  }
#ifdef __x86_64__
  _mm_sfence();
#endif
  pool.finished[piece % MOST_PIECES] = piece + 1;
  return true;
}

static void wake_a_worker(void) {
  for (unsigned sleepers; (sleepers = pool.asleep & pool.wanted);) {
    int worker = __builtin_ctz(sleepers);
    if (atomic_fetch_and(&pool.asleep, ~(1u << worker)) >> worker & 1) {
      sem_post(&pool.alarms[worker]);
      return;
    }
  }
}

// A worker that misses its alarm costs only time: the caller takes any piece that is left.
static void *work(void *number) {
  size_t worker = (size_t)number;
  while (!pool.stopping) {
    for (int i = 0; i < 2 && pool.has_job; i++) wake_a_worker();  // so the caller pays for one
    for (uint64_t busy = now(); pool.wanted >> worker & 1 && now() - busy < AWAKE_NS;) {
      if (copy_next_piece()) busy = now();
      else wait_a_moment();
    }
    pool.asleep |= 1u << worker;
    sem_wait(&pool.alarms[worker]);
  }
  return NULL;
}

// With as many as the system allows. They leave signals to the program's own threads.
static void start_workers(size_t count) {
  pool.wanted = (1u << count) - 1;
  wake_a_worker();
  if (pool.workers >= count) return;
  sigset_t all, usual;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &usual);
  for (; pool.workers < count; pool.workers++) {
    sem_init(&pool.alarms[pool.workers], 0, 0);
    if (pthread_create(&pool.threads[pool.workers], NULL, work, (void *)pool.workers)) break;
  }
  pthread_sigmask(SIG_SETMASK, &usual, NULL);
}

static void stop_workers(void) {
  pool.wanted = 0;
  pool.stopping = true;
  for (size_t i = 0; i < pool.workers; i++) sem_post(&pool.alarms[i]);
  for (size_t i = 0; i < pool.workers; i++) pthread_join(pool.threads[i], NULL);
  pool.workers = pool.asleep = 0;
  pool.stopping = false;
}

// --- The ring ---

enum { MAPPING = MOST_SLOTS * SLOT + HUGE_PAGE };

// Resetting a context unpins what it pinned, and frees what it allocated.
static int look_up_slot(size_t slot, allocation *found) {
  *found = (allocation){0};
  if (ring.slots[slot].memory) TRY(look_up(ring.slots[slot].memory, found));
  bool is_reused = ring.slots[slot].is_allocated && found->id != ring.slots[slot].id;
  if (found->kind != HOST_MEMORY || is_reused) ring.slots[slot].memory = NULL;
  return 0;
}

// One by one, so that a small transfer pins little, and a large one need not unpin it.
static int pin_slot(size_t slot) {
  if (!ring.mapping) {
    void *mapping = mmap(NULL, MAPPING, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) return OUT_OF_MEMORY;
    madvise(mapping, MAPPING, MADV_HUGEPAGE);
    madvise(mapping, MAPPING, MADV_DONTFORK);  // sharing could part these pages from the GPU's
    ring.mapping = mapping;
  }
  void *memory = ring.mapping + -(uintptr_t)ring.mapping % HUGE_PAGE + slot * SLOT;
  ring.slots[slot].is_allocated = cuMemHostRegister(memory, SLOT, PORTABLE) != 0;
  if (ring.slots[slot].is_allocated) TRY(cuMemHostAlloc(&memory, SLOT, PORTABLE));
  allocation found;
  int error = look_up(memory, &found);
  ring.slots[slot].memory = memory, ring.slots[slot].id = found.id;
  return error;
}

// Gives the job the slots that it needs, or those that can be pinned. After a refusal it asks for
// no more. A job starts where the last one ended, on lines that have left the cores' caches.
static void take_slots(job *job, size_t end) {
  size_t all = job->piece == HUGE_PAGE ? MOST_SLOTS : USUAL_SLOTS;
  if (job->through_cache) all = CACHED_SLOTS;
  bool rotates = !job->through_cache && end >= SMALLEST_BATCH;
  size_t slot = rotates ? ring.next_slot : 0;
  job->ring = 0;
  for (size_t tried = 0; tried < all && job->ring < end; tried++, slot++) {
    allocation found;
    if (look_up_slot(slot %= all, &found)) break;
    if (!ring.slots[slot].memory && (ring.refusal || (ring.refusal = pin_slot(slot)))) continue;
    job->slots[job->ring / SLOT] = ring.slots[slot].memory;
    job->ring += SLOT;
  }
  if (rotates) ring.next_slot = slot;
}

static int unpin_slot(size_t slot) {
  allocation found;
  TRY(look_up_slot(slot, &found));
  char *memory = ring.slots[slot].memory;
  if (!memory) return 0;
  TRY(cuCtxPushCurrent(found.context));
  int error = ring.slots[slot].is_allocated ? cuMemFreeHost(memory) : cuMemHostUnregister(memory);
  if (!error) ring.slots[slot].memory = NULL;
  return first_error(error, cuCtxPopCurrent(&found.context));
}

// --- A job's way through the ring ---

// A new array has no pages yet. Threads that fault on the same huge page would each clear one.
static bool lacks_pages(const part *part) {
  if (part->size < 2 * HUGE_PAGE || !is_packed(part->span, part->span->host_pitch)) return false;
  uintptr_t middle = (uintptr_t)part->span->host + part->offset + part->size / 2;
  unsigned char present = 1;
  mincore((void *)(middle - middle % HUGE_PAGE), 1, &present);
  return !(present & 1);
}

static size_t power_of_two(size_t near, size_t least, size_t most) {
  while (least < most && 2 * least <= near) least *= 2;
  return least;
}

// Gives each part its position, and returns where the last one ends.
static size_t lay_out(job *job) {
  job->piece = power_of_two(job->bytes / 100, SMALLEST_PIECE, LARGEST_PIECE);
  size_t end = 0;
  for (part *each = job->parts; each < job->parts + job->count; each++) {
    if (!job->upward && job->bytes >= 8 * HUGE_PAGE && lacks_pages(each)) {
      uintptr_t host = (uintptr_t)each->span->host + each->offset;
      end += (host - host % 256 - end) % HUGE_PAGE;  // so that a piece is one huge page
      job->piece = HUGE_PAGE, each->joins_previous = false;
    } else if (!each->joins_previous) {
      end += -end % 256;
    }
    each->position = end, end += each->size;
  }
  return end;
}

// One driver copy for each part between two positions in a slot, or for each run of joined ones.
static int queue_batch(const job *job, size_t start, size_t stop) {
  const part *end = job->parts + job->count;
  for (const part *each = part_at(job, start); each < end && each->position < stop; each++) {
    const part *first = each;
    while (each + 1 < end && each[1].joins_previous && each[1].position < stop) each++;
    size_t at = max(start, first->position), last = min(stop, each->position + each->size);
    size_t offset = first->offset + at - first->position;
    TRY(queue_copy(job, first->span, offset, last - at, in_ring(job, at)));
  }
  return 0;
}

// `*end` is lowered if time runs out. Everything here counts in pieces.
static int pump(job *job, size_t *end) {
  size_t total = (*end + job->piece - 1) / job->piece, room = job->ring / job->piece;
  size_t largest = job->through_cache ? SLOT / 2 : SLOT;
  size_t batch = power_of_two(*end / 16, max(SMALLEST_BATCH, job->piece), largest) / job->piece;
  size_t offered = 0, copied = 0, queued = 0, landed = 0, first = job->first_piece = pool.limit;
  bool needs_events = !job->upward || total > room;
  void *events[MOST_BATCHES] = {0};
  int error = 0;
  pool.job = job;
  while (!error && (copied < total || queued < total)) {
    while (copied < offered && pool.finished[(first + copied) % MOST_PIECES] == first + copied + 1)
      copied++;
    if (needs_events && landed < queued) {
      int status = cuEventQuery(events[landed / batch % MOST_BATCHES]);
      if (!status) landed = min(landed + batch, queued);
      else if (status != NOT_READY) error = status;
    }
    size_t takeable = job->upward ? min(landed + room, total) : landed;
    size_t queueable = job->upward ? copied : copied + room, next = min(queued + batch, total);
    if (takeable > offered) {
      pool.limit = first + (offered = takeable);
      wake_a_worker();
    }
    bool has_event = !needs_events || queued < landed + MOST_BATCHES * batch;
    if (!error && queued < next && next <= queueable && has_event) {
      void **event = &events[queued / batch % MOST_BATCHES];
      error = queue_batch(job, queued * job->piece, next * job->piece);
      if (!error && needs_events && !*event) error = cuEventCreate(event, UNTIMED);
      if (!error && needs_events) error = cuEventRecord(*event, job->stream);
      queued = next;
      if (now() > job->deadline) total = max(offered, queued);
      continue;
    }
    // With four workers or more, they would run out of work while the caller copied a huge piece.
    bool must_stay = job->piece == HUGE_PAGE && landed < queued && pool.wanted >= 1 << 3;
    if (must_stay || !copy_next_piece()) {
      if (copied < offered) wait_a_moment();
      else spin_a_moment();  // for the GPU: on a crowded core, a yield would leave the link idle
    }
  }
  uint64_t taken = atomic_exchange(&pool.next, pool.limit);  // after an error, drops the rest
  for (uint64_t piece = first + copied; piece < taken; piece++)
    while (pool.finished[piece % MOST_PIECES] != piece + 1) wait_a_moment();
  error = first_error(error, cuStreamSynchronize(job->stream));
  for (size_t i = 0; i < MOST_BATCHES && events[i]; i++)
    error = first_error(error, cuEventDestroy(events[i]));
  *end = min(*end, total * job->piece);
  return error;
}

static size_t count_threads(const job *job, int asked) {
  size_t useful = min(max(job->bytes / BYTES_PER_THREAD, 1), MOST_THREADS);
  if (asked > 0 || useful == 1) return min(useful, max((size_t)asked, 1));
  cpu_set_t cores;  // too small only for a machine that has cores to spare
  if (!sched_getaffinity(0, sizeof cores, &cores)) useful = min(useful, (size_t)CPU_COUNT(&cores));
  if (job->piece == HUGE_PAGE) return useful;
  return min(useful, job->upward ? UPLOAD_THREADS : DOWNLOAD_THREADS);
}

// For the caller whose turn it is. Leaves `*moved` at 0 if there is no ring.
static int copy_through_ring(job *job, transfer_options *options, size_t *moved) {
  size_t end = lay_out(job), threads = count_threads(job, options->threads);
  job->through_cache = job->upward && has_cldemote && threads >= 10 && end > SLOT;
  int error = 0;
  pool.has_job = true;
  start_workers(threads - 1);
  take_slots(job, end);
  if (job->ring) error = pump(job, &end);
  else options->refusal = ring.refusal, end = 0;
  pool.has_job = false;
  for (const part *each = job->parts; each < job->parts + job->count; each++)
    *moved += min(each->size, end - min(end, each->position));
  return error;
}

// --- A transfer, as one job after another ---

static int copy_directly(const job *job, size_t *moved) {
  int error = 0;
  for (const part *each = job->parts; !error && each < job->parts + job->count; each++) {
    size_t size = min(each->size, 1024 * MiB - *moved);  // then it may be time to pause
    error = queue_copy(job, each->span, each->offset, size, NULL);
    *moved += size;
  }
  return first_error(error, cuStreamSynchronize(job->stream));
}

// Takes as many spans as can go the same way as the first, of which `skip` bytes are done.
static int gather(job *job, const transfer_span *spans, size_t count, size_t skip, allocation on) {
  job->count = job->bytes = 0;
  for (const transfer_span *span = spans; span < spans + count; span++, skip = 0) {
    size_t size = bytes_of(span) - skip, reach;
    if (!size) continue;
    bool is_near = (uintptr_t)span->device - on.start < on.size;
    allocation next = on;
    if (!is_near) TRY(look_up(span->device, &next));
    if (!next.kind || next.context != on.context || next.gpu != on.gpu) break;
    TRY(pinned_reach(address_of(span->host, span->host_pitch, span, skip), &reach));
    bool pinned = reach > 0, is_row = is_packed(span, span->host_pitch);
    if (is_row && pinned) size = min(size, reach);
    else if (!is_row) {  // the GPU is slow to read short rows from across the link
      size_t extent = (size_t)span->host_pitch * (span->rows - 1) + span->row_bytes;
      if (pinned && skip) TRY(pinned_reach(span->host, &reach));
      pinned = span->host_pitch > 0 && extent <= reach && span->row_bytes >= KiB;
    }
    if (job->count && pinned != job->pinned) break;
    const transfer_span *last = job->count ? job->parts[job->count - 1].span : NULL;
    bool joins = last && is_near && on.context && is_packed(last, last->device_pitch) &&
                 is_packed(span, span->device_pitch) &&
                 (uintptr_t)last->device + bytes_of(last) == (uintptr_t)span->device;
    job->parts[job->count++] = (part){span, skip, size, 0, joins};
    job->pinned = pinned, job->bytes += size, on = next;
    if (skip + size < bytes_of(span)) break;
  }
  return 0;
}

// In the context that owns the GPU's memory. A stream of another GPU cannot carry the copies.
static int wait_for_earlier_work(job *job, void *context, const transfer_options *options) {
  job->stream = NULL;
  if (options->use_stream) {
    void *owner = context;
    if ((uintptr_t)options->stream > LAST_DEFAULT_STREAM)
      TRY(cuStreamGetCtx(options->stream, &owner));
    TRY(cuStreamSynchronize(options->stream));
    if (owner == context) {
      job->stream = options->stream;
      return 0;
    }
  }
  return cuCtxSynchronize();
}

static int run_job(job *job, transfer_options *options, size_t *moved) {
  bool is_one_row = job->count == 1 && job->parts->span->rows == 1;
  bool is_tiny = is_one_row && job->bytes <= (job->upward ? PLAIN_UP : PLAIN_DOWN);
  bool is_worth_a_wait = !is_one_row || job->bytes > SLOT;
  int error = 0;
  if (!job->pinned && !is_tiny &&
      !(is_worth_a_wait ? pthread_mutex_lock(&turn) : pthread_mutex_trylock(&turn))) {
    error = copy_through_ring(job, options, moved);
    pthread_mutex_unlock(&turn);
  }
  return error || *moved ? error : copy_directly(job, moved);
}

static int next_job(job *job, const transfer_span *spans, size_t count, size_t skip,
                    transfer_options *options, size_t *moved) {
  allocation on;
  TRY(look_up(spans->device, &on));
  if (!on.kind) return INVALID_VALUE;
  void *context = on.context, *popped;
  if (!on.context) TRY(cuDevicePrimaryCtxRetain(&context, on.gpu));
  int error = cuCtxPushCurrent(context);
  if (!error) {
    error = gather(job, spans, count, skip, on);
    if (!error) error = wait_for_earlier_work(job, context, options);
    if (!error) error = run_job(job, options, moved);
    error = first_error(error, cuCtxPopCurrent(&popped));
  }
  return on.context ? error : first_error(error, cuDevicePrimaryCtxRelease(on.gpu));
}

// A forked child has none of the threads, and no ring.
static void forget_after_fork(void) {
  memset(&pool, 0, sizeof pool);
  memset(&ring, 0, sizeof ring);
  pthread_mutex_init(&turn, NULL);
}

static void set_up(void) {
#ifdef __x86_64__
  unsigned other, features;
  has_cldemote = __get_cpuid_count(7, 0, &other, &other, &features, &other) && features >> 25 & 1;
#endif
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name, version, ...) &&(*(void **)&name = dlsym(library, #name #version))
  has_driver = library DRIVER_CALLS(FIND) && !pthread_atfork(NULL, NULL, forget_after_fork);
}

static int transfer(bool upward, const transfer_span *spans, size_t count,
                    transfer_options *options) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, set_up);
  if (!has_driver) return NO_DEVICE;
  job job = {.upward = upward, .parts = calloc(count + 1, sizeof(part)), .deadline = UINT64_MAX};
  if (!job.parts) return OUT_OF_MEMORY;
  if (options->pause_after_ms > 0)
    job.deadline = now() + 1000000 * (uint64_t)options->pause_after_ms;
  int error = 0;
  for (size_t at = 0, skip = options->moved, moved = 0; !error; skip += moved) {
    while (at < count && skip >= bytes_of(&spans[at])) skip -= bytes_of(&spans[at++]);
    if (at == count) break;
    if (moved && now() > job.deadline) error = TRANSFER_PAUSED;
    moved = 0;
    if (!error) error = next_job(&job, spans + at, count - at, skip, options, &moved);
    options->moved += moved;
  }
  if (error != TRANSFER_PAUSED) options->moved = 0;
  free(job.parts);
  return error;
}

int transfer_upload(const transfer_span *spans, size_t count, transfer_options *options) {
  return transfer(true, spans, count, options ? options : &(transfer_options){0});
}

int transfer_download(const transfer_span *spans, size_t count, transfer_options *options) {
  return transfer(false, spans, count, options ? options : &(transfer_options){0});
}

int transfer_release(void) {
  pthread_mutex_lock(&turn);
  stop_workers();
  int error = 0;
  for (size_t slot = 0; slot < MOST_SLOTS; slot++) error = first_error(error, unpin_slot(slot));
  if (!error && ring.mapping) {  // pages that are still pinned must keep their addresses
    munmap(ring.mapping, MAPPING);
    ring.mapping = NULL;
  }
  ring.refusal = 0;
  pthread_mutex_unlock(&turn);
  return error;
}
#endif
