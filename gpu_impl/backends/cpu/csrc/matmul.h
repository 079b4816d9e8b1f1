// y = x·Wᵀ, at the speed at which memory delivers W or the arithmetic allows, whichever is lower.
//
// W is read once, in order. Each block meets every row of x while it is in L1, and meanwhile a later
// block is fetched. An output's terms are added in the same order however many rows or threads there
// are, so a token's logits do not depend on its batch.
#pragma once
#include <stdlib.h>

#include "team.h"
#include "tiles.h"

#ifndef BAND
#define BAND 96        // rows that share one reading of a panel
#endif
#ifndef PREFETCH
#define PREFETCH 8192  // bytes ahead
#endif
#define LEAST_PEAK 1e-30f

INLINE int64_t input_bytes(const Matrix *m) {
    return is_float(m->coding) ? sizeof(float) * BLOCK : sizeof(Inputs);
}

INLINE int64_t staged_bytes(const Matrix *m, int64_t rows) {
    return round_up(rows * blocks_of(m) * input_bytes(m), 64);
}

// The finest steps that keep each code in 16 bits and their norm within MOST_NORM.
// An input that is not finite makes the scale NaN.
static void quantise_inputs(const float *x, Inputs *out) {
    float peak = peak_of(x, BLOCK);
    peak = peak < LEAST_PEAK ? LEAST_PEAK : peak;
    floats unit[BLOCK / LANES], squares = splat(0), sums[2] = {0};
    UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
        unit[i] = AT(x + i * LANES) * (1 / peak);
        squares = fma_ps(unit[i], unit[i], squares);
        sums[2 * i * LANES / BLOCK] += AT(x + i * LANES);
    }
    const float norm = sqrtf(sum_lanes(squares));
    const float steps = norm * 32767 < MOST_NORM ? 32767 : MOST_NORM / norm;
    UNROLLED for (int i = 0; i < BLOCK / LANES; i++) store_shorts(out->codes + i * LANES, nearest(unit[i] * steps));
    out->scale = norm == 0 ? 0 : peak / steps;
    out->sums[0] = sum_lanes(sums[0]), out->sums[1] = sum_lanes(sums[1]);
}

// Copy x to [block][row], as the tiles read it.
static void stage(const Matrix *m, const float *x, int64_t stride, int64_t rows, char *staged) {
    const int64_t blocks = blocks_of(m);
    FOR_SHARE(item, rows * blocks) {
        const int64_t row = item / blocks, block = item % blocks, left = m->inputs - block * BLOCK;
        const float *from = x + row * stride + block * BLOCK;
        float padded[BLOCK];
        if (left < BLOCK) from = memcpy(memset(padded, 0, sizeof padded), from, sizeof(float) * left);
        char *to = staged + (block * rows + row) * input_bytes(m);
        if (is_float(m->coding)) memcpy(to, from, sizeof padded);
        else quantise_inputs(from, (Inputs *)to);
    }
}

// totals[rows][PANEL] = a panel times `rows` of the `all` staged rows.
static void multiply_panel(const Matrix *m, int64_t panel, const char *staged, int64_t rows, int64_t all,
                           float *totals) {
    _Alignas(64) char copy[BLOCK / 2 * LINE];
    // Rows are split evenly among the fewest tiles. The first decodes the weights for the others.
    const int64_t tiles = (rows + ROWS - 1) / ROWS, height = (rows + tiles - 1) / tiles;
    const int64_t runs = tiles * (PANEL / WIDTH) * (BLOCK / RUN), bytes = block_bytes(m);
    const int copies = tiles > 1 && m->coding > INT16;
    Tile t = {.m = m, .block = block_at(m, panel, 0), .pace = (bytes + runs - 1) / runs};
    memset(totals, 0, sizeof(float) * rows * PANEL);
    for (int64_t block = 0; block < blocks_of(m); block++, t.block += bytes) {
        t.ahead = t.block + PREFETCH;
        for (int64_t top = 0; top < rows; top += height) {
            const int decoded = copies && top > 0;
            t.inputs = staged + (block * all + top) * input_bytes(m);
            t.totals = totals + top * PANEL;
            t.codes = decoded ? copy : t.block + codes_at(m);
            for (t.output = 0; t.output < PANEL; t.output += WIDTH, t.ahead += BLOCK / RUN * t.pace) {
                t.copy = copies ? copy + 4 * t.output : NULL;
                TILES_OF[decoded ? INT16 : m->coding](&t, least(height, rows - top));
            }
        }
    }
}

static void write_panel(const Matrix *m, int64_t panel, const char *staged, int64_t rows, float *y, int add) {
    _Alignas(64) float totals[BAND * PANEL];
    const int64_t bands = (rows + BAND - 1) / BAND, height = round_up((rows + bands - 1) / bands, ROWS);
    for (int64_t top = 0; top < rows; top += least(height, BAND)) {
        const int64_t here = least(least(height, BAND), rows - top);
        multiply_panel(m, panel, staged + top * input_bytes(m), here, rows, totals);
        for (int64_t row = 0; row < here; row++)
            for (int64_t i = 0; i < PANEL; i += LANES) {
                floats value = AT(totals + row * PANEL + i) + AT(m->bias + panel * PANEL + i);
                float *out = y + (top + row) * m->outputs + panel * PANEL + i;
                if (add) value += AT(out);
                AT(out) = value;
            }
    }
}

// y[rows][m->outputs] = (add ? y : 0) + x·Wᵀ + bias. Every thread of the team calls it.
static void matmul(Team *team, const Matrix *m, const float *x, int64_t stride, int64_t rows, float *y,
                   int add, char *staged) {
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const int64_t panels = m->outputs / PANEL;
    team->taken[thread].value = 0;
    prefetch(block_at(m, share_start(panels, thread), 0), PREFETCH);
    stage(m, x, stride, rows, staged);
    barrier(team);
    // Cores can differ in speed, so a thread that has done its share helps with the others.
    for (int64_t turn = 0; turn < threads; turn++) {
        const int64_t owner = (thread + turn) % threads, start = share_start(panels, owner);
        const int64_t length = share_start(panels, owner + 1) - start;
        int64_t *taken = &team->taken[owner].value, step;
        while (__atomic_load_n(taken, __ATOMIC_RELAXED) < length &&
               (step = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < length)
            write_panel(m, start + step, staged, rows, y, add);
    }
    barrier(team);
}

int64_t linear(const Matrix *m, const float *x, int64_t rows, float *y, int64_t threads) {
    char *staged = aligned_alloc(64, staged_bytes(m, rows));
    if (!staged) return 1;
    Counter taken[threads];
    Team team = {.taken = taken};
#pragma omp parallel num_threads(threads)
    matmul(&team, m, x, m->inputs, rows, y, 0, staged);
    free(staged);
    return 0;
}
