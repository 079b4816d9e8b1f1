// The threads of one parallel region.
//
// They wait at a barrier of our own. Each thread that enters OpenMP gets a team, and once the teams
// outnumber the cores libgomp's barrier goes to sleep at once, hundreds of times in a pass.
#pragma once
#include <omp.h>
#include <sched.h>

#include "simd.h"

#define SPINS 2000  // before a waiting thread offers its core to others

typedef struct {
    _Alignas(64) int64_t value;  // in a cache line of its own
} Counter;

typedef struct {
    Counter arrivals;
    Counter *taken;  // for each thread, how many panels of its share have been taken
} Team;

// Loop over this thread's part of 0 to n.
#define FOR_SHARE(i, n)                                                        \
    for (int64_t i = share_start(n, omp_get_thread_num()),                     \
                 i##_end = share_start(n, omp_get_thread_num() + 1);           \
         i < i##_end; i++)

INLINE int64_t share_start(int64_t n, int64_t thread) { return n * thread / omp_get_num_threads(); }

static void barrier(Team *team) {
    int64_t *arrivals = &team->arrivals.value;
    const int64_t all = round_up(__atomic_add_fetch(arrivals, 1, __ATOMIC_ACQ_REL), omp_get_num_threads());
    for (int64_t spins = 0; __atomic_load_n(arrivals, __ATOMIC_ACQUIRE) < all; spins++) {
        if (spins < SPINS) relax();
        else sched_yield();
    }
}
