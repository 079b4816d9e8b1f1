// Attention over a cache whose entries are found through a list of slots.
//
// An entry is a head's key or value, padded to 16 numbers: floats, or in a narrow cache int16 codes
// and then their scale. At the size of float16 those are some ten times as precise.
#pragma once
#include "api.h"
#include "simd.h"

#define QUERIES 24  // that share one pass over the keys and values

typedef struct {
    const float *query;  // a padded head
    float *out;          // a head
    int64_t first, end;  // the positions that it may see
} Query;

INLINE int64_t padded_head(const Model *model) { return round_up(model->head_size, 16); }

int64_t entry_bytes(const Model *model) {
    const int64_t width = padded_head(model);
    return model->narrow_cache ? sizeof(int16_t) * width + sizeof(float) : sizeof(float) * width;
}

// The floats that `attend` needs for rows of at most this length.
INLINE int64_t attention_room(const Model *model, int64_t length) {
    return QUERIES * round_up(length, 16) + (QUERIES + LANES) * padded_head(model);
}

static void store_entry(const Model *model, char *entry, const float *head) {
    const int64_t width = padded_head(model);
    if (!model->narrow_cache) {
        memcpy(entry, head, sizeof(float) * width);
        return;
    }
    const float peak = fmaxf(peak_of(head, width), 1e-30f);
    floats zero = splat(0);  // or NaN, if a number is not finite
    for (int64_t d = 0; d < width; d += LANES) {
        store_shorts(entry + 2 * d, nearest(AT(head + d) * (32767 / peak)));
        zero += AT(head + d) * 0;
    }
    const float scale = peak / 32767 + sum_lanes(zero);
    memcpy(entry + 2 * width, &scale, sizeof scale);
}

// Read the LANES entries from position `at` into out[vector of a head][entry]. The last repeats.
static void load_entries(const Model *model, const char *entries, const int32_t *slots, int64_t at,
                         int64_t end, floats *out) {
    const int64_t width = padded_head(model), bytes = entry_bytes(model);
    for (int64_t i = 0; i < LANES; i++) {
        const char *entry = entries + slots[least(at + i, end - 1)] * bytes;
        const char *later = entries + slots[least(at + i + 32, end - 1)] * bytes;
        for (int64_t b = 0; b < bytes; b += 64) __builtin_prefetch(later + b, 0, 1);
        if (model->narrow_cache) {
            float scale;
            memcpy(&scale, entry + 2 * width, sizeof scale);
            for (int64_t d = 0; d < width; d += LANES) out[d + i] = to_floats(load_shorts(entry + 2 * d)) * scale;
        } else {
            for (int64_t d = 0; d < width; d += LANES) out[d + i] = AT(entry + 4 * d);
        }
    }
}

// A query's product with each of LANES keys.
INLINE floats score(const float *query, const floats *keys, int64_t width) {
    floats dots[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) dots[i] = AT(query) * keys[i];
    for (int64_t d = LANES; d < width; d += LANES)
        UNROLLED for (int i = 0; i < LANES; i++) dots[i] = fma_ps(AT(query + d), keys[d + i], dots[i]);
    UNROLLED for (int n = LANES / 2; n > 0; n /= 2)
        UNROLLED for (int i = 0; i < n; i++) dots[i] = fold(dots[2 * i], dots[2 * i + 1]);
    return dots[0];
}

// Turn scores into weights: e^(score − greatest) from `first` to `end`, and 0 outside. Returns their sum.
static float weigh(float *scores, int64_t count, int64_t first, int64_t end, float cap) {
    for (int64_t i = 0; cap && i < count; i += LANES)
        AT(scores + i) = cap * (1 - 2 / (1 + exp_lanes(AT(scores + i) * (2 / cap))));  // tanh
    for (int64_t i = 0; i < first; i++) scores[i] = -INFINITY;
    for (int64_t i = end; i < count; i++) scores[i] = -INFINITY;
    floats top = splat(-INFINITY), sum = splat(0);
    for (int64_t i = 0; i < count; i += LANES) top = max_ps(top, AT(scores + i));
    const float greatest = max_lanes(top);
    for (int64_t i = 0; i < count; i += LANES) {
        const floats score = AT(scores + i);
        sum += AT(scores + i) = where(score == -INFINITY, splat(0), exp_lanes(score - greatest));
    }
    return sum_lanes(sum);
}

INLINE void mix(float *mixed, const float *weights, const floats *values, int64_t width) {
    floats each[LANES];
    UNROLLED for (int i = 0; i < LANES; i++) each[i] = splat(weights[i]);
    for (int64_t d = 0; d < width; d += LANES) {
        floats sum = each[0] * values[d];
        UNROLLED for (int i = 1; i < LANES; i++) sum = fma_ps(each[i], values[d + i], sum);
        AT(mixed + d) += sum;
    }
}

// Attend n ≤ QUERIES queries of one row, in order of position, to one head of the cache.
static void attend(const Model *model, const Query *queries, int n, const char *keys, const char *values,
                   const int32_t *slots, float *room) {
    // A position always takes the same lane, so its sums do not depend on the other queries.
    const int64_t start = queries[0].first / LANES * LANES, end = queries[n - 1].end;
    const int64_t count = round_up(end - start, LANES), width = padded_head(model);
    floats *entries = (floats *)room;
    float *mixed = room + LANES * width, *scores = mixed + QUERIES * width, sums[QUERIES];
    for (int64_t i = 0; i < count; i += LANES) {
        load_entries(model, keys, slots, start + i, end, entries);
        for (int q = 0; q < n; q++) AT(scores + q * count + i) = score(queries[q].query, entries, width);
    }
    for (int q = 0; q < n; q++)
        sums[q] = weigh(scores + q * count, count, queries[q].first - start, queries[q].end - start,
                        model->attention_cap);
    memset(mixed, 0, sizeof(float) * n * width);
    for (int64_t i = 0; i < count; i += LANES) {
        load_entries(model, values, slots, start + i, end, entries);
        for (int q = 0; q < n; q++) mix(mixed + q * width, scores + q * count + i, entries, width);
    }
    for (int q = 0; q < n; q++) {
        for (int64_t d = 0; d < width; d += LANES) AT(mixed + q * width + d) /= sums[q];
        memcpy(queries[q].out, mixed + q * width, sizeof(float) * model->head_size);
    }
}
