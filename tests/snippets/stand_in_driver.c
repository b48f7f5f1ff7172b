// A driver with two GPUs, whose copies land late and which refuses what the real one refuses.
#define _GNU_SOURCE
#include "stand_in_driver.h"

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { GPUS = 2, STREAMS = 3, MOST_RANGES = 4096, DEEPEST_STACK = 8 };
enum { HOST = 1, DEVICE = 2, UNIFIED = 4, PORTABLE = 1 };
static const uintptr_t OTHER_ADDRESSES = (uintptr_t)1 << 56;

_Atomic long pin_limit = -1, calls_until_failure;
_Atomic long forbids_registering, fails_to_unregister, has_other_addresses, is_stalled;
_Atomic long live_events, retains, pushed_contexts, pinned_bytes, pending_copies;
_Atomic long copies, pageable_copies, context_waits;

typedef struct copy {
  char *to;
  const char *from;
  size_t width, rows, to_pitch, from_pitch;
  bool is_slow;
  struct copy *next;
} copy;

typedef struct {
  copy *first, *last;
  long queued, landed, awaited;
} stream;

typedef struct {
  stream *stream;
  long ticket;
  int gpu;
} event;

typedef struct {
  uintptr_t start, shift;  // the GPU's address is their sum
  size_t size;
  unsigned kind;
  int gpu;
  enum { DECLARED, POOLED, REGISTERED, ALLOCATED } origin;
  uint64_t id;
} range;

static struct context {
  long retains;
} contexts[GPUS];
static stream streams[GPUS * STREAMS];
static range ranges[MOST_RANGES];
static size_t range_count;
static uint64_t last_id;
static unsigned random_state;
static void *last_registered;
static bool is_forked;
static _Thread_local int stack[DEEPEST_STACK], depth;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER, has_landed = PTHREAD_COND_INITIALIZER;

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define LOCKED __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)

static int injected(void) { return calls_until_failure && !--calls_until_failure ? UNKNOWN : 0; }

// A call that waits or tidies up does so even when it reports a failure, so it injects that last.
#define ENTER                            \
  if (is_forked) return NOT_INITIALIZED; \
  LOCKED
#define ENTER_OR_FAIL \
  ENTER;              \
  if (injected()) return UNKNOWN
#define NEED_CONTEXT \
  if (!depth) return INVALID_CONTEXT

static int current_gpu(void) { return stack[depth - 1]; }
static int gpu_of(const stream *queue) { return (int)(queue - streams) / STREAMS; }

// --- Streams ---

static stream *any_ready_stream(void) {
  int first = rand_r(&random_state) % (GPUS * STREAMS);
  for (int i = 0; i < GPUS * STREAMS; i++) {
    stream *queue = &streams[(first + i) % (GPUS * STREAMS)];
    if (queue->first && (!queue->first->is_slow || queue->awaited > queue->landed)) return queue;
  }
  return NULL;
}

static void *land_copies(void *unused) {
  prctl(PR_SET_TIMERSLACK, 1);
  pthread_mutex_lock(&lock);
  for (;;) {
    stream *queue;
    while (!(queue = any_ready_stream())) pthread_cond_wait(&has_work, &lock);
    copy *next = queue->first;
    size_t likelihood = next->width * next->rows < 16384 ? 64 : 3;  // or many rows would take long
    int delay = (size_t)rand_r(&random_state) % likelihood ? 0 : rand_r(&random_state) % 400;
    pthread_mutex_unlock(&lock);
    if (delay) usleep((unsigned)delay);
    while (is_stalled) usleep(100);
    for (size_t row = 0; row < next->rows; row++)
      memcpy(next->to + row * next->to_pitch, next->from + row * next->from_pitch, next->width);
    pthread_mutex_lock(&lock);
    queue->first = next->next, queue->landed++, pending_copies--;
    free(next);
    if (queue->landed <= queue->awaited) pthread_cond_broadcast(&has_landed);
  }
  return unused;
}

static void note_fork(void) { is_forked = true; }

__attribute__((constructor)) static void start(void) {
  pthread_t thread;
  if (pthread_create(&thread, NULL, land_copies, NULL)) abort();
  pthread_detach(thread);
  pthread_atfork(NULL, NULL, note_fork);
}

static void enqueue(stream *queue, copy wanted) {
  copy *added = malloc(sizeof *added);
  *added = wanted;
  *(queue->first ? &queue->last->next : &queue->first) = added;
  queue->last = added, queue->queued++, pending_copies++;
  pthread_cond_signal(&has_work);
}

static void hurry(stream *queue, long ticket) {
  if (ticket <= queue->awaited) return;
  queue->awaited = ticket;
  pthread_cond_signal(&has_work);
}

static void wait_for(stream *queue) {
  long ticket = queue->queued;
  hurry(queue, ticket);
  while (queue->landed < ticket) pthread_cond_wait(&has_landed, &lock);
}

static stream *find_stream(void *handle) {
  if ((uintptr_t)handle <= 2) return depth ? &streams[current_gpu() * STREAMS] : NULL;
  return (uintptr_t)handle - (uintptr_t)streams < sizeof streams ? handle : NULL;
}

static stream *find_own_stream(void *handle) {
  stream *queue = find_stream(handle);
  return queue && gpu_of(queue) == current_gpu() ? queue : NULL;
}

int cuStreamSynchronize(void *handle) {
  ENTER;
  if (!find_stream(handle)) return INVALID_HANDLE;
  wait_for(find_stream(handle));
  return injected();
}

int cuStreamGetCtx(void *handle, void **context) {
  ENTER_OR_FAIL;
  if (!find_stream(handle)) return INVALID_HANDLE;
  *context = &contexts[gpu_of(find_stream(handle))];
  return 0;
}

int cuEventCreate(event **made, unsigned flags) {
  ENTER_OR_FAIL;
  NEED_CONTEXT;
  if (flags > 7) return INVALID_VALUE;
  *made = calloc(1, sizeof(event));
  (*made)->gpu = current_gpu(), live_events++;
  return 0;
}

int cuEventRecord(event *marker, void *handle) {
  ENTER_OR_FAIL;
  NEED_CONTEXT;
  stream *queue = find_stream(handle);
  if (!marker || !queue || gpu_of(queue) != marker->gpu) return INVALID_HANDLE;
  marker->stream = queue, marker->ticket = queue->queued;
  return 0;
}

int cuEventQuery(event *marker) {
  ENTER;
  if (!marker) return INVALID_HANDLE;
  if (!marker->stream || marker->stream->landed >= marker->ticket) return injected();
  hurry(marker->stream, marker->ticket);
  return NOT_READY;
}

int cuEventDestroy_v2(event *marker) {
  ENTER;
  if (!marker) return INVALID_HANDLE;
  free(marker), live_events--;
  return injected();
}

// --- Contexts ---

int cuCtxPushCurrent_v2(struct context *context) {
  ENTER_OR_FAIL;
  if ((context != contexts && context != contexts + 1) || depth == DEEPEST_STACK)
    return INVALID_CONTEXT;
  stack[depth++] = (int)(context - contexts), pushed_contexts++;
  return 0;
}

int cuCtxPopCurrent_v2(void **context) {
  ENTER;
  NEED_CONTEXT;
  *context = &contexts[stack[--depth]], pushed_contexts--;
  return injected();
}

int cuCtxGetCurrent(void **context) {
  ENTER_OR_FAIL;
  *context = depth ? &contexts[current_gpu()] : NULL;
  return 0;
}

int cuCtxSynchronize(void) {
  ENTER;
  NEED_CONTEXT;
  for (int i = 0; i < STREAMS; i++) wait_for(&streams[current_gpu() * STREAMS + i]);
  context_waits++;
  return injected();
}

int cuDevicePrimaryCtxRetain(void **context, int gpu) {
  ENTER_OR_FAIL;
  if (gpu < 0 || gpu >= GPUS) return INVALID_VALUE;
  *context = &contexts[gpu], contexts[gpu].retains++, retains++;
  return 0;
}

int cuDevicePrimaryCtxRelease_v2(int gpu) {
  ENTER;
  if (gpu < 0 || gpu >= GPUS || !contexts[gpu].retains) return INVALID_CONTEXT;
  contexts[gpu].retains--, retains--;
  return injected();
}

// --- Memory ---

static range *find_range(const void *address) {
  for (range *each = ranges; each < ranges + range_count; each++)
    if ((uintptr_t)address - each->start < each->size) return each;
  return NULL;
}

static void add_range(range added) {
  if (range_count == MOST_RANGES) abort();
  added.id = ++last_id;
  if (added.kind == HOST && added.origin != ALLOCATED && has_other_addresses)
    added.shift = OTHER_ADDRESSES;
  if (added.origin >= REGISTERED) pinned_bytes += (long)added.size;
  ranges[range_count++] = added;
}

static void remove_range(range *gone) {
  if (gone->origin >= REGISTERED) pinned_bytes -= (long)gone->size;
  if (gone->origin == ALLOCATED) munmap((void *)gone->start, gone->size);
  *gone = ranges[--range_count];
}

static bool may_pin(size_t size) { return pin_limit < 0 || pinned_bytes + (long)size <= pin_limit; }

int cuMemHostRegister_v2(void *start, size_t size, unsigned flags) {
  ENTER_OR_FAIL;
  NEED_CONTEXT;
  if (flags != PORTABLE) return INVALID_VALUE;  // both GPUs will use it
  if (forbids_registering) return NOT_SUPPORTED;
  if (find_range(start) || find_range((char *)start + size - 1)) return ALREADY_REGISTERED;
  if (!may_pin(size)) return OUT_OF_MEMORY;
  add_range((range){(uintptr_t)start, 0, size, HOST, current_gpu(), REGISTERED, 0});
  last_registered = start;
  return 0;
}

int cuMemHostAlloc(void **start, size_t size, unsigned flags) {
  ENTER_OR_FAIL;
  NEED_CONTEXT;
  if (flags != PORTABLE) return INVALID_VALUE;
  if (!may_pin(size)) return OUT_OF_MEMORY;
  *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  add_range((range){(uintptr_t)*start, 0, size, HOST, current_gpu(), ALLOCATED, 0});
  return 0;
}

static int unpin(void *start, unsigned origin) {
  ENTER_OR_FAIL;
  NEED_CONTEXT;
  range *found = find_range(start);
  if (!found || found->start != (uintptr_t)start || found->origin != origin) return NOT_REGISTERED;
  if (fails_to_unregister) return UNKNOWN;
  remove_range(found);
  return 0;
}

int cuMemHostUnregister(void *start) { return unpin(start, REGISTERED); }
int cuMemFreeHost(void *start) { return unpin(start, ALLOCATED); }

// Ordinary memory is no error: it has no context and no kind, and the rest is left as it was.
int cuPointerGetAttributes(unsigned count, int *names, void **values, const void *address) {
  ENTER_OR_FAIL;
  range *found = find_range(address);
  for (unsigned i = 0; i < count; i++) {
    void *value = values[i];
    if (names[i] == 1) *(void **)value = found && found->origin != POOLED ? &contexts[found->gpu] : 0;
    else if (names[i] == 2) *(unsigned *)value = found ? found->kind : 0;
    else if (names[i] == 9) *(int *)value = found ? found->gpu : -2;
    else if (!found) continue;
    else if (names[i] == 3) *(uintptr_t *)value = (uintptr_t)address + found->shift;
    else if (names[i] == 7) *(uint64_t *)value = found->id;
    else if (names[i] == 11) *(uintptr_t *)value = found->start + found->shift;
    else if (names[i] == 12) *(size_t *)value = found->size;
    else return INVALID_VALUE;
  }
  return 0;
}

static bool stays_inside(const range *found, const void *start, size_t extent) {
  return !found || (uintptr_t)start + extent <= found->start + found->size;
}

static int check_and_enqueue(copy wanted, void *handle) {
  NEED_CONTEXT;
  stream *queue = find_own_stream(handle);
  if (!queue) return INVALID_HANDLE;
  if (!wanted.width) return 0;
  range *to = find_range(wanted.to), *from = find_range(wanted.from);
  range *device = to && to->kind == DEVICE ? to : from;
  if (!device || device->kind != DEVICE || device->gpu != current_gpu() ||
      !stays_inside(to, wanted.to, (wanted.rows - 1) * wanted.to_pitch + wanted.width) ||
      !stays_inside(from, wanted.from, (wanted.rows - 1) * wanted.from_pitch + wanted.width))
    return INVALID_VALUE;
  copies++;
  pageable_copies += !to || !from;
  enqueue(queue, wanted);
  return 0;
}

int cuMemcpyAsync(void *to, const void *from, size_t size, void *handle) {
  ENTER_OR_FAIL;
  return check_and_enqueue((copy){.to = to, .from = from, .width = size, .rows = 1}, handle);
}

typedef struct {
  size_t x, y;
  unsigned kind;
  char *host, *device, *array;
  size_t pitch;
} copy_end;

typedef struct {
  copy_end from, to;
  size_t width, rows;
} copy_2d;

static char *start_of(copy_end end) {
  return (end.kind == HOST ? end.host : end.device) + end.y * end.pitch + end.x;
}

static bool is_valid(copy_end end, size_t width) {
  bool is_memory = end.kind == HOST || end.kind == DEVICE || end.kind == UNIFIED;
  return is_memory && width <= end.pitch && end.pitch <= INT32_MAX;
}

int cuMemcpy2DAsync_v2(const copy_2d *asked, void *handle) {
  ENTER_OR_FAIL;
  copy_end to = asked->to, from = asked->from;
  if (!is_valid(to, asked->width) || !is_valid(from, asked->width)) return INVALID_VALUE;
  copy wanted = {start_of(to), start_of(from), asked->width, asked->rows, to.pitch, from.pitch, 0, 0};
  return check_and_enqueue(wanted, handle);
}

// --- The controls ---

void stand_in_seed(unsigned seed) {
  LOCKED;
  random_state = seed;
}

void stand_in_allocate(void *start, size_t size, int gpu, bool from_a_pool) {
  LOCKED;
  add_range((range){(uintptr_t)start, 0, size, DEVICE, gpu, from_a_pool ? POOLED : DECLARED, 0});
}

void stand_in_pin(void *start, size_t size) {
  LOCKED;
  add_range((range){(uintptr_t)start, 0, size, HOST, 0, DECLARED, 0});
}

void stand_in_forget(void *start, size_t size) {
  LOCKED;
  for (size_t i = range_count; i--;)
    if (ranges[i].start - (uintptr_t)start < size) remove_range(&ranges[i]);
}

void stand_in_reset(int gpu) {
  LOCKED;
  for (size_t i = range_count; i--;)
    if (ranges[i].gpu == gpu && ranges[i].origin >= REGISTERED) remove_range(&ranges[i]);
}

void *stand_in_context(int gpu) { return &contexts[gpu]; }
void *stand_in_stream(int gpu, int number) { return &streams[gpu * STREAMS + number]; }

void *stand_in_last_registered(void) {
  LOCKED;
  return last_registered;
}

void stand_in_write_late(void *handle, void *to, const void *from, size_t size) {
  LOCKED;
  enqueue(handle, (copy){.to = to, .from = from, .width = size, .rows = 1, .is_slow = true});
}
