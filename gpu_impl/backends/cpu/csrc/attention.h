// Attention over a cache whose entries are found through a list of slots.
#pragma once
#include <math.h>

#include "simd.h"

#define QUERIES 4     // that share one pass over the keys and values
#define SLOTS_AHEAD 16

typedef struct {
    const float *query;  // `width` floats, zero past the head's size
    float *out;          // likewise
    int64_t first, end;  // the positions that it may see
} Query;

// Turn scores into weights: e^(score − greatest) inside the query's range, 0 outside. Returns their sum.
static float weigh(float *scores, int64_t count, int64_t first, int64_t end) {
    floats top = splat(-INFINITY), sum = splat(0);
    for (int64_t i = 0; i < first; i++) scores[i] = -INFINITY;
    for (int64_t i = end; i < round_up(count, LANES); i++) scores[i] = -INFINITY;
    for (int64_t i = 0; i < count; i += LANES) top = SIMD(max_ps)(top, AT(scores + i));
    float greatest = top[0];
    for (int lane = 1; lane < LANES; lane++) greatest = top[lane] > greatest ? top[lane] : greatest;
    for (int64_t i = 0; i < count; i += LANES) {
        floats score = AT(scores + i);
        sum += AT(scores + i) = (floats)((ints)exp_lanes(score - greatest) & (score != -INFINITY));
    }
    return sum_lanes(sum);
}

INLINE void prefetch_entry(const float *entries, const int32_t *slots, int64_t i, int64_t count,
                           int64_t width) {
    if (i + SLOTS_AHEAD < count)
        for (int64_t d = 0; d < width; d += 16)
            __builtin_prefetch(entries + slots[i + SLOTS_AHEAD] * width + d, 0, 1);
}

// `vectors` vectors of each output, from `offset` on, with their sums held in registers.
INLINE void mix(const Query *queries, const float *values, const int32_t *slots, int64_t count,
                int64_t width, const float *weights, int64_t stride, const float *sums,
                int64_t offset, const int n, const int vectors) {
    floats mixed[QUERIES][4] = {0};
    for (int64_t i = 0; i < count; i++) {
        if (offset == 0) prefetch_entry(values, slots, i, count, width);
        const float *value = values + slots[i] * width + offset;
#pragma GCC unroll 4
        for (int q = 0; q < n; q++)
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++)
                mixed[q][v] =
                    fma_ps(splat(weights[q * stride + i]), AT(value + v * LANES), mixed[q][v]);
    }
#pragma GCC unroll 4
    for (int q = 0; q < n; q++)
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++)
            AT(queries[q].out + offset + v * LANES) = mixed[q][v] / sums[q];
}

INLINE void attend_n(const Query *queries, const float *keys, const float *values,
                     const int32_t *slots, int64_t width, float *scores, const int n) {
    const int64_t first = queries[0].first, count = queries[n - 1].end - first;
    const int64_t stride = round_up(count, LANES);
    slots += first;
    for (int64_t i = 0; i < count; i++) {
        prefetch_entry(keys, slots, i, count, width);
        const float *key = keys + slots[i] * width;
        floats dots[QUERIES] = {0};
        for (int64_t d = 0; d < width; d += LANES)
#pragma GCC unroll 4
            for (int q = 0; q < n; q++)
                dots[q] = fma_ps(AT(queries[q].query + d), AT(key + d), dots[q]);
#pragma GCC unroll 4
        for (int q = 0; q < n; q++) scores[q * stride + i] = sum_lanes(dots[q]);
    }
    float sums[QUERIES];
    for (int q = 0; q < n; q++)
        sums[q] = weigh(scores + q * stride, count, queries[q].first - first, queries[q].end - first);
    const int wide = LANES / 4;
    int64_t d = 0;
    for (; d + wide * LANES <= width; d += wide * LANES)
        mix(queries, values, slots, count, width, scores, stride, sums, d, n, wide);
    for (; d < width; d += LANES)
        mix(queries, values, slots, count, width, scores, stride, sums, d, n, 1);
}

// Attend n ≤ QUERIES queries of one row, in order of position, to one head of the cache.
static void attend(const Query *queries, int n, const float *keys, const float *values,
                   const int32_t *slots, int64_t width, float *scores) {
    switch (n) {
        case 1: attend_n(queries, keys, values, slots, width, scores, 1); break;
        case 2: attend_n(queries, keys, values, slots, width, scores, 2); break;
        case 3: attend_n(queries, keys, values, slots, width, scores, 3); break;
        default: attend_n(queries, keys, values, slots, width, scores, 4);
    }
}
