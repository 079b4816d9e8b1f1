// One block of weights times a few rows of inputs, with the sums in registers.
#pragma once
#include "formats.h"

#define WIDTH (VECTORS * LANES)  // outputs in a tile

// BLOCK inputs of one token, for an integer coding. The scale is the token's own.
typedef struct {
    int16_t codes[BLOCK];
    float scale, sums[2], unused;  // the sums of its two halves are what offsets multiply
} Inputs;

typedef struct {
    const Matrix *m;
    const char *block;
    const char *codes;   // the block's own, or a decoded copy
    char *copy;          // if not null, where to leave the codes as INT16 for the next rows
    const void *inputs;  // Inputs, or BLOCK floats, for each row
    float *totals;       // [row][PANEL], added to
    int64_t output;      // the first
    const char *ahead;   // what to prefetch: `pace` bytes with each run
    int64_t pace;
} Tile;

#define EACH_ROW UNROLLED for (int r = 0; r < rows; r++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < VECTORS; v++)

// Into L2, as L1 can track too few misses.
INLINE const char *prefetch(const char *ahead, int64_t bytes) {
    for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(ahead + i, 0, 1);
    return ahead + bytes;
}

INLINE void float_tile(const Tile *t, const int coding, const int rows) {
    const float *x = t->inputs;
    const char *ahead = t->ahead, *w = t->codes + t->output * bits_of(coding) / 8;
    float *totals = t->totals + t->output;
    floats sums[ROWS][VECTORS], weights[VECTORS];
    EACH_ROW EACH_VECTOR sums[r][v] = AT(totals + r * PANEL + v * LANES);
    for (int run = 0; run < BLOCK; run += RUN) {
        ahead = prefetch(ahead, t->pace);
#pragma GCC unroll 1
        for (int k = run; k < run + RUN; k++) {
            EACH_VECTOR weights[v] = load_floats(w, k * PANEL + v * LANES, coding);
            EACH_ROW EACH_VECTOR sums[r][v] = add_product(sums[r][v], weights[v], splat(x[r * BLOCK + k]));
        }
    }
    EACH_ROW EACH_VECTOR AT(totals + r * PANEL + v * LANES) = sums[r][v];
}

INLINE shorts splat_pair(const int16_t *codes) {
    int32_t pair;
    memcpy(&pair, codes, sizeof pair);
    return (shorts)((ints){0} + pair);
}

INLINE void integer_tile(const Tile *t, const int coding, const int rows) {
    const Matrix *m = t->m;
    const Inputs *x = t->inputs;
    const int64_t groups = m->groups, pace = t->pace, size = groups == 1 ? BLOCK : BLOCK / 2;
    const char *ahead = t->ahead, *w = t->codes + 4 * t->output;
    char *copy = t->copy;
    float *totals = t->totals + t->output;
    for (int64_t group = 0; group < groups; group++) {
        ints sums[ROWS][VECTORS];
        EACH_ROW EACH_VECTOR sums[r][v] = (ints){0};
#pragma GCC unroll 1
        for (int64_t k = group * size; k < (group + 1) * size; k += RUN, w += run_bytes(coding)) {
            ahead = prefetch(ahead, pace);
            UNROLLED for (int pair = 0; pair < PAIRS; pair++) {
                shorts weights[VECTORS];
                EACH_VECTOR weights[v] = decode(w + 4 * v * LANES, pair, coding);
                if (coding != INT16 && rows > ROWS / 2 && copy)
                    EACH_VECTOR *(shorts *)(copy + (k / 2 + pair) * LINE + 4 * v * LANES) = weights[v];
                EACH_ROW {
                    const shorts inputs = splat_pair(x[r].codes + k + 2 * pair);
                    EACH_VECTOR sums[r][v] = add_dot(sums[r][v], weights[v], inputs);
                }
                // Without this the compiler loads every pair first, and runs out of registers.
                __asm__ volatile("" ::: "memory");
            }
        }
        EACH_VECTOR {
            const floats scales = load_scales(m, t->block + scales_at(m, group), t->output + v * LANES);
            EACH_ROW {
                float *total = totals + r * PANEL + v * LANES;
                AT(total) = fma_ps(to_floats(sums[r][v]), scales * x[r].scale, AT(total));
            }
        }
        if (m->offsets) EACH_VECTOR {
            const floats offsets = load_scales(m, t->block + offsets_at(m, group), t->output + v * LANES);
            EACH_ROW {
                float *total = totals + r * PANEL + v * LANES;
                AT(total) = fma_ps(offsets, splat(x[r].sums[group]), AT(total));
            }
        }
    }
}

// A tile with its coding and rows as constants, which is what keeps the sums in registers.
#define CASE(tile, coding, n) case n: if (n <= ROWS) tile(t, coding, n); break;
#define TILES(tile, coding)                                                                  \
    static void tiles_##coding(const Tile *t, int rows) {                                    \
        switch (rows) {                                                                      \
            CASE(tile, coding, 1) CASE(tile, coding, 2) CASE(tile, coding, 3)                \
            CASE(tile, coding, 4) CASE(tile, coding, 5) CASE(tile, coding, 6)                \
        }                                                                                    \
    }
TILES(float_tile, FLOAT32)
TILES(float_tile, BFLOAT16)
TILES(float_tile, FLOAT16)
TILES(integer_tile, INT16)
TILES(integer_tile, FLOAT12)
TILES(integer_tile, INT8)
TILES(integer_tile, INT4)

static void (*const TILES_OF[])(const Tile *, int) = {
    [FLOAT32] = tiles_FLOAT32, [BFLOAT16] = tiles_BFLOAT16, [FLOAT16] = tiles_FLOAT16,
    [INT16] = tiles_INT16,     [FLOAT12] = tiles_FLOAT12,   [INT8] = tiles_INT8,
    [INT4] = tiles_INT4,
};
