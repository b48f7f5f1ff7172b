// The controls of a stand-in for the CUDA driver. Its "device memory" is the test's own memory.
#include <stdbool.h>
#include <stddef.h>

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED };
enum { INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_READY = 600, ALREADY_REGISTERED = 712 };
enum { NOT_REGISTERED = 713, NOT_SUPPORTED = 801, UNKNOWN = 999 };

// Settings.
extern _Atomic long pin_limit;  // in bytes; negative for none
extern _Atomic long forbids_registering, fails_to_unregister, has_other_addresses, is_stalled;
extern _Atomic long calls_until_failure;  // 1 fails the next; a poll that is early does not count

// What is alive. Contexts, retains and pins that the test made through the controls are left out.
extern _Atomic long live_events, retains, pushed_contexts, pinned_bytes, pending_copies;

// What has happened.
extern _Atomic long copies, pageable_copies, context_waits;

void stand_in_seed(unsigned seed);
void stand_in_allocate(void *start, size_t size, int gpu, bool from_a_pool);
void stand_in_pin(void *start, size_t size);
void stand_in_forget(void *start, size_t size);  // every allocation and pin that starts in here
void stand_in_reset(int gpu);                    // drops what the driver pinned in that context
void *stand_in_context(int gpu);
void *stand_in_stream(int gpu, int number);  // 0 is the default one; 1 and 2 do not block on it
void *stand_in_last_registered(void);

// Like a slow kernel: it lands only once something waits for its stream.
void stand_in_write_late(void *stream, void *to, const void *from, size_t size);
