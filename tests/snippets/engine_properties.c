// Seeded properties of transfer.c against the stand-in driver.  Usage: PROPERTY SEED EFFORT
#define _GNU_SOURCE
#define TRANSFER_DECLARATIONS_ONLY
#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "stand_in_driver.h"
#include "transfer.c"

enum { KiB = 1 << 10, MiB = 1 << 20, MOST_SPANS = 40, MARGIN = 4 * KiB, NOISE_PERIOD = 250007 };

static _Thread_local unsigned case_seed, random_state;
static unsigned first_seed, effort;

#define CHECK(condition) ((condition) ? (void)0 : fail(#condition, __LINE__))
static void fail(const char *condition, int line) {
  fprintf(stderr, "line %d, case %u: %s\n", line, case_seed, condition);
  _exit(1);
}

// The linker sends these two calls here, so that the engine is tested unchanged.
void *__real_dlopen(const char *, int);
void *__wrap_dlopen(const char *name, int flags) {
  CHECK(!strcmp(name, "libcuda.so.1"));
  return __real_dlopen(NULL, flags);
}

static _Atomic long threads_allowed = INT32_MAX;
int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
  return threads_allowed-- > 0 ? __real_pthread_create(thread, attributes, run, argument) : EAGAIN;
}

static void seed(unsigned number) { case_seed = first_seed + number, random_state = case_seed; }
static size_t below(size_t limit) { return (size_t)rand_r(&random_state) % limit; }
static bool one_in(size_t chances) { return !below(chances); }

// Small sizes are as likely as large ones, and so are the neighbours of a power of two.
static size_t any_size(size_t most) {
  size_t power = (size_t)1 << below(64 - (size_t)__builtin_clzl(most));
  size_t size = one_in(3) ? power + below(3) - 1 : power + below(power);
  return size < most ? size : most;
}

// --- A list of spans, from noise that has no zeros into memory that has nothing else ---

typedef struct {
  char *noise, *blank;
  size_t size;
  bool upward;
  transfer_span spans[MOST_SPANS];
  size_t count, host_used, device_used;
} plan;

static char *new_pages(size_t size) {
  char *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(pages != MAP_FAILED);
  madvise(pages, size, MADV_HUGEPAGE);
  return pages;
}

static plan new_plan(size_t size) {
  plan made = {.noise = new_pages(size), .blank = new_pages(size), .size = size};
  for (size_t i = 0; i < NOISE_PERIOD; i++) made.noise[i] = (char)(1 + below(255));
  for (size_t at = NOISE_PERIOD; at < size; at += NOISE_PERIOD)
    memcpy(made.noise + at, made.noise, size - at < NOISE_PERIOD ? size - at : NOISE_PERIOD);
  mprotect(made.noise, size, PROT_READ);
  return made;
}

static char *host_of(const plan *plan) { return plan->upward ? plan->noise : plan->blank; }
static char *device_of(const plan *plan) { return plan->upward ? plan->blank : plan->noise; }

static void begin(plan *plan, bool upward) {
  stand_in_forget(plan->noise, plan->size), stand_in_forget(plan->blank, plan->size);
  plan->upward = upward, plan->count = 0;
  plan->host_used = MARGIN + below(MARGIN), plan->device_used = MARGIN + below(MARGIN);
}

static char *take(char *memory, size_t *used, size_t row, size_t rows, ptrdiff_t pitch) {
  size_t reach = rows ? (size_t)labs(pitch) * (rows - 1) : 0, start = *used;
  *used += rows ? reach + row : 0;
  return memory + start + (pitch < 0 ? reach : 0);
}

static void add(plan *plan, size_t row, size_t rows, ptrdiff_t host_pitch, ptrdiff_t device_pitch) {
  char *host = take(host_of(plan), &plan->host_used, row, rows, host_pitch);
  char *device = take(device_of(plan), &plan->device_used, row, rows, device_pitch);
  CHECK(plan->host_used + MARGIN <= plan->size && plan->device_used + MARGIN <= plan->size);
  plan->spans[plan->count++] = (transfer_span){host, device, row, rows, host_pitch, device_pitch};
}

static void plan_one_row(plan *plan, bool upward, size_t size, int gpu) {
  begin(plan, upward);
  add(plan, size, 1, 0, 0);
  stand_in_allocate(plan->spans->device, size, gpu, false);
}

static void add_any_span(plan *plan, size_t bytes) {
  size_t rows = one_in(2) ? 1 : any_size(200), row = rows ? bytes / rows : bytes;
  ptrdiff_t pitches[2];
  for (int i = 0; i < 2; i++) pitches[i] = (ptrdiff_t)(row + (one_in(2) ? 0 : any_size(row / 4 + 9)));
  if (one_in(6)) pitches[0] *= -1;
  if (one_in(8)) pitches[!plan->upward] = one_in(2) ? 0 : (ptrdiff_t)row / 2;  // only a source repeats
  if (rows == 1 && one_in(2)) pitches[0] = pitches[1] = 7;                     // which is not read
  add(plan, row, rows, pitches[0], pitches[1]);
}

static void pin_some_of(char *start, size_t size) {
  size_t cut = below(size + 1), way = below(5);
  if (way < 2) stand_in_pin(start, size);
  if (way == 2 || way == 4) stand_in_pin(start, cut);
  if (way >= 3) stand_in_pin(start + cut, size - cut);
}

static void plan_anything(plan *plan, size_t bytes) {
  begin(plan, one_in(2));
  size_t count = any_size(MOST_SPANS), allocated = plan->device_used;
  bool has_pins = one_in(2), has_pools = one_in(3), has_two_gpus = one_in(3);
  for (int gpu = one_in(2); plan->count < count;) {
    size_t share = bytes / count + 1;
    if (one_in(2)) plan->host_used += any_size(300);
    if (one_in(3)) plan->device_used += any_size(300);
    size_t host = plan->host_used;
    add_any_span(plan, one_in(3) ? any_size(share) : share - below(share / 4 + 1));
    if (has_pins && one_in(2)) pin_some_of(host_of(plan) + host, plan->host_used - host);
    if (plan->count < count && one_in(2)) continue;
    size_t size = plan->device_used - allocated;
    stand_in_allocate(device_of(plan) + allocated, size, gpu, has_pools && one_in(2));
    allocated += size, gpu ^= has_two_gpus && one_in(2);
  }
}

static size_t blank_used(const plan *plan) {
  return (plan->upward ? plan->device_used : plan->host_used) + MARGIN;
}

// Blanks the rows again, so that whatever else is left was written outside them.
static void check_bytes(const plan *plan, bool must_have_arrived) {
  static const char zeros[64 * KiB];
  for (const transfer_span *span = plan->spans; span < plan->spans + plan->count; span++) {
    for (ptrdiff_t row = 0; row < (ptrdiff_t)span->rows; row++) {
      char *host = (char *)span->host + row * span->host_pitch;
      char *device = (char *)span->device + row * span->device_pitch;
      CHECK(!must_have_arrived || !memcmp(host, device, span->row_bytes));
      memset(plan->upward ? device : host, 0, span->row_bytes);
    }
  }
  for (size_t at = 0, end = blank_used(plan); at < end; at += sizeof zeros)
    CHECK(!memcmp(plan->blank + at, zeros, end - at < sizeof zeros ? end - at : sizeof zeros));
}

static int call(const plan *plan, transfer_options *options) {
  return (plan->upward ? transfer_upload : transfer_download)(plan->spans, plan->count, options);
}

static void check_nothing_is_left(void) {
  CHECK(!pending_copies);
  CHECK(!live_events);
  CHECK(!retains);
  CHECK(!pushed_contexts);
  CHECK(pinned_bytes <= 128 * MiB);
}

static void move(const plan *plan, transfer_options options) {
  int status;
  do status = call(plan, &options);
  while (status == TRANSFER_PAUSED && options.pause_after_ms);
  CHECK(status == SUCCESS);
  CHECK(options.moved == 0);
  check_bytes(plan, true);
}

static transfer_options with_threads(int threads) { return (transfer_options){.threads = threads}; }

static transfer_options any_options(void) {
  transfer_options options = {.threads = (int)below(17), .pause_after_ms = one_in(3)};
  options.use_stream = one_in(2);
  options.stream = one_in(3) ? (void *)below(3) : stand_in_stream(one_in(2), 1);
  return options;
}

static void release(void) {
  CHECK(transfer_release() == SUCCESS);
  CHECK(pinned_bytes == 0);
}

static long count_threads(void) {
  long count = 0;
  DIR *tasks = opendir("/proc/self/task");
  for (struct dirent *task; (task = readdir(tasks));) count += task->d_name[0] != '.';
  closedir(tasks);
  return count;
}

#define EVENTUALLY(condition) \
  for (int tries = 0; !(condition); usleep(1000)) (++tries < 20000 ? (void)0 : fail(#condition, __LINE__))

// --- The properties ---

// A limit on pinning makes the ring small, so that a modest transfer goes round it.
static void any_spans_arrive(void) {
  plan plan = new_plan(20 * MiB);
  for (unsigned i = 0; i < 40 * effort; i++) {
    seed(i), stand_in_seed(case_seed);
    if (i % 10 == 0) {
      release();
      pin_limit = (long[]){4 * MiB, -1, 8 * MiB, 0}[i / 10 % 4];
      forbids_registering = one_in(4);
      has_other_addresses = one_in(3);
    }
    plan_anything(&plan, i % 20 == 1 ? (size_t)pin_limit + 4 * MiB : any_size(2 * MiB) + below(MiB / 4));
    move(&plan, any_options());
    check_nothing_is_left();
  }
}

static void untouched_pages_are_filled(void) {
  plan plan = new_plan(44 * MiB);
  for (unsigned i = 0; i < effort; i++) {
    seed(i), begin(&plan, false);
    madvise(plan.blank, plan.size, MADV_DONTNEED);
    size_t sizes[] = {any_size(MiB), 28 * MiB + below(MiB), any_size(MiB), 7 * MiB + below(MiB)};
    for (int n = 0; n < 4; n++) add(&plan, sizes[n], 1, 0, 0), plan.host_used += any_size(MiB);
    stand_in_allocate(plan.noise, plan.size, 0, false);
    pin_limit = i % 2 ? -1 : 8 * MiB;
    move(&plan, (transfer_options){.threads = i % 3 == 1 ? 1 : 5, .pause_after_ms = i % 3 == 2});
    check_nothing_is_left(), release();
  }
}

static void a_transfer_larger_than_any_ring_pins_little(void) {
  plan plan = new_plan(132 * MiB);
  for (int upward = 0; upward < 2; upward++) {
    plan_one_row(&plan, upward, 131 * MiB + 1, 0);
    move(&plan, with_threads(100));
    check_nothing_is_left();
  }
  CHECK(!pageable_copies);
}

static void *unstall_soon(void *unused) {
  EVENTUALLY(pending_copies);
  usleep(5000), is_stalled = false;
  return unused;
}

static void a_slow_transfer_pauses_with_nothing_in_flight(void) {
  plan plan = new_plan(10 * MiB);
  pin_limit = 4 * MiB;
  for (int upward = 0; upward < 2; upward++) {
    plan_one_row(&plan, upward, 9 * MiB, 0);
    transfer_options options = {.threads = 3, .pause_after_ms = 1};
    pthread_t thread;
    is_stalled = true;
    pthread_create(&thread, NULL, unstall_soon, NULL);
    CHECK(call(&plan, &options) == TRANSFER_PAUSED);
    check_nothing_is_left(), pthread_join(thread, NULL);
    CHECK(0 < options.moved && options.moved < 9 * MiB);
    CHECK(!memcmp(plan.spans->host, plan.spans->device, options.moved));
    move(&plan, options);
  }
}

static _Atomic int callers_at_work;

static void *call_again_and_again(void *number) {
  plan plan = new_plan(8 * MiB);
  for (unsigned i = 0; i < 8 * effort; i++) {
    seed(1000 * (unsigned)(size_t)number + i);
    plan_anything(&plan, i % 8 == 3 ? 5 * MiB : 256 * KiB + any_size(MiB));
    move(&plan, any_options());
  }
  callers_at_work--;
  return NULL;
}

static void callers_share_it_while_another_releases(void) {
  pthread_t callers[3];
  callers_at_work = 3;
  pin_limit = 4 * MiB;
  for (size_t i = 0; i < 3; i++) pthread_create(&callers[i], NULL, call_again_and_again, (void *)i);
  for (; callers_at_work; usleep(30000)) CHECK(transfer_release() == SUCCESS);
  for (size_t i = 0; i < 3; i++) pthread_join(callers[i], NULL);
  check_nothing_is_left(), release();
}

// Round the ring on one GPU, then from pinned rows to a pool on the other, then a plain copy.
static void plan_every_kind_of_call(plan *plan, bool upward) {
  begin(plan, upward);
  add(plan, 4 * MiB + 300 * KiB, 1, 0, 0), add(plan, 500, 20, 600, 700);
  size_t first_gpu = plan->device_used;
  add(plan, 8 * KiB, 4, 9 * KiB, 8 * KiB), add(plan, 100, 1, 0, 0);
  stand_in_pin(plan->spans[2].host, 35 * KiB);
  stand_in_allocate(device_of(plan), first_gpu, 0, false);
  stand_in_allocate(device_of(plan) + first_gpu, MiB, 1, true);
}

static void any_driver_call_may_fail(void) {
  plan plan = new_plan(6 * MiB);
  long errors = 0, stride = effort < 10 ? 10 / effort : 1;
  pin_limit = 4 * MiB;
  for (int upward = 0; upward < 2; upward++) {
    for (long nth = 1, unspent = 0; !unspent; nth += stride) {
      seed((unsigned)nth), plan_every_kind_of_call(&plan, upward);
      transfer_options options = {.stream = stand_in_stream(0, 1), .use_stream = 1, .threads = 3};
      calls_until_failure = nth;
      int status = call(&plan, &options);
      unspent = calls_until_failure, calls_until_failure = 0;
      CHECK(status == SUCCESS || (status == UNKNOWN && !unspent));
      check_nothing_is_left(), check_bytes(&plan, status == SUCCESS);
      errors += status != SUCCESS;
      plan_one_row(&plan, one_in(2), MiB, 1), move(&plan, with_threads(3));
      if (nth < 16) release();  // so that the calls which pin have their turn
    }
  }
  CHECK(errors * stride > 40);
}

static void any_call_of_a_release_may_fail(void) {
  plan plan = new_plan(2 * MiB);
  for (forbids_registering = 0; forbids_registering < 2; forbids_registering++) {
    for (long nth = 1, unspent = 0; !unspent; nth++) {
      plan_one_row(&plan, true, MiB, 0), move(&plan, with_threads(2));
      calls_until_failure = nth;
      int status = transfer_release();
      unspent = calls_until_failure, calls_until_failure = 0;
      CHECK(status == (unspent ? SUCCESS : UNKNOWN));
      plan_one_row(&plan, false, MiB, 1), move(&plan, with_threads(2));
      check_nothing_is_left(), release();
    }
  }
}

static bool is_mapped(void *page) { return !msync(page, 1, MS_ASYNC); }

static void pages_are_kept_when_unregistering_fails(void) {
  plan plan = new_plan(2 * MiB);
  plan_one_row(&plan, true, MiB, 0), move(&plan, with_threads(2));
  fails_to_unregister = true;
  CHECK(transfer_release() == UNKNOWN);
  CHECK(pinned_bytes && is_mapped(stand_in_last_registered()));
  move(&plan, with_threads(2));
  fails_to_unregister = false;
  release();
  CHECK(!is_mapped(stand_in_last_registered()));
}

static void the_ring_is_pinned_again_after_a_reset(void) {
  plan plan = new_plan(2 * MiB);
  for (forbids_registering = 0; forbids_registering < 2; forbids_registering++) {
    for (int gpu = 0; gpu < 2; gpu++) {
      plan_one_row(&plan, gpu, MiB, gpu), move(&plan, with_threads(2));
      CHECK(pinned_bytes && !pageable_copies);
      stand_in_reset(gpu);
    }
    release();
  }
}

static void pinned_memory_needs_no_ring(void) {
  plan plan = new_plan(4 * MiB);
  for (int way = 0; way < 4; way++) {
    has_other_addresses = way / 2;
    copies = 0;
    begin(&plan, way % 2);
    add(&plan, MiB, 1, 0, 0), add(&plan, 256 * KiB, 4, 512 * KiB, 256 * KiB);
    stand_in_allocate(device_of(&plan), plan.size, 0, false), stand_in_pin(host_of(&plan), plan.size);
    CHECK(call(&plan, NULL) == SUCCESS);
    check_bytes(&plan, true);
    CHECK(copies == 2 && !pinned_bytes);
  }
}

static void memory_that_is_on_no_gpu_is_refused(void) {
  plan plan = new_plan(2 * MiB);
  begin(&plan, true), add(&plan, MiB, 1, 0, 0);
  CHECK(call(&plan, NULL) == INVALID_VALUE);
  stand_in_allocate(plan.spans->device, MiB - 1, 0, false);
  CHECK(call(&plan, NULL) == INVALID_VALUE);
  check_nothing_is_left();
}

static void it_copies_with_the_threads_that_can_be_started(void) {
  plan plan = new_plan(3 * MiB);
  for (int allowed = 0; allowed < 3; allowed++) {
    threads_allowed = allowed;
    plan_one_row(&plan, allowed % 2, 2 * MiB, 0), move(&plan, with_threads(8));
    CHECK(threads_allowed < 0);
    release();
  }
}

static void *move_one(void *plan) { return move(plan, with_threads(4)), NULL; }

static void a_fork_during_a_transfer_harms_neither_side(void) {
  plan plan = new_plan(3 * MiB);
  plan_one_row(&plan, false, 2 * MiB, 0), move_one(&plan);
  pthread_t caller;
  is_stalled = true;
  pthread_create(&caller, NULL, move_one, &plan);
  EVENTUALLY(pending_copies);
  usleep(20000);  // a sanitizer's allocator does not survive a fork while another thread is in it
  void *ring = stand_in_last_registered();
  pid_t child = fork();
  if (!child) {
    alarm(20);
    CHECK(!is_mapped(ring));
    CHECK(call(&plan, NULL) == NOT_INITIALIZED);
    _exit(transfer_release());
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  is_stalled = false;
  pthread_join(caller, NULL);
  check_nothing_is_left();
}

static bool is_idle(void) {
  clock_t before = clock();
  usleep(50000);
  return clock() - before < CLOCKS_PER_SEC / 2000;
}

// It ends with workers alive, which must not keep the process from exiting.
static void workers_sleep_when_idle_and_end_on_release(void) {
  plan plan = new_plan(5 * MiB);
  long usual = count_threads();
  plan_one_row(&plan, true, 4 * MiB, 0), move_one(&plan);
  CHECK(count_threads() == usual + 3);
  for (int tries = 0; !is_idle(); tries++) CHECK(tries < 40);
  release();
  EVENTUALLY(count_threads() == usual);
  move_one(&plan);
}

int main(int count, char **arguments) {
  CHECK(count == 4);
  first_seed = (unsigned)atoi(arguments[2]), effort = (unsigned)atoi(arguments[3]);
  seed(0);
#define PROPERTY(name) \
  if (!strcmp(arguments[1], #name)) return name(), 0
  PROPERTY(any_spans_arrive);
  PROPERTY(untouched_pages_are_filled);
  PROPERTY(a_transfer_larger_than_any_ring_pins_little);
  PROPERTY(a_slow_transfer_pauses_with_nothing_in_flight);
  PROPERTY(callers_share_it_while_another_releases);
  PROPERTY(any_driver_call_may_fail);
  PROPERTY(any_call_of_a_release_may_fail);
  PROPERTY(pages_are_kept_when_unregistering_fails);
  PROPERTY(the_ring_is_pinned_again_after_a_reset);
  PROPERTY(pinned_memory_needs_no_ring);
  PROPERTY(memory_that_is_on_no_gpu_is_refused);
  PROPERTY(it_copies_with_the_threads_that_can_be_started);
  PROPERTY(a_fork_during_a_transfer_harms_neither_side);
  PROPERTY(workers_sleep_when_idle_and_end_on_release);
  return 2;
}
