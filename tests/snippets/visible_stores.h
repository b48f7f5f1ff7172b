// The sanitizers cannot see a non-temporal store, so under them it is an ordinary, aligned one.
#define _GNU_SOURCE
#ifdef __x86_64__
#include <emmintrin.h>
#define _mm_stream_si128 _mm_store_si128
#endif
