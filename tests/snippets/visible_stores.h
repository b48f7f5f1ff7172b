// The sanitizers cannot see a non-temporal store, so under them it is an ordinary, aligned one.
#define _GNU_SOURCE
#ifdef __x86_64__
#include <cpuid.h>
#include <emmintrin.h>
#define _mm_stream_si128 _mm_store_si128
// So that both ways of copying run on any CPU: one without CLDEMOTE takes it for a no-op.
#define __get_cpuid_count(leaf, part, a, b, features, d) (*(a) = *(features) = 1u << 25)
#endif
