// y = x·Wᵀ for a few rows of x, at the speed at which memory delivers W.
//
// W is packed in panels of LANES outputs, so each weight is loaded once and meets every row of x
// in a register. An output's terms are added in the same order however many rows there are, so a
// token's logits do not depend on its batch.
#pragma once
#include <omp.h>

#include "simd.h"

enum { FLOAT32, BFLOAT16, FLOAT16, INT8, BFLOAT16_DOT };

typedef struct {
    const char *weights;        // [panel][input][lane]; bfloat16 keeps two inputs in a lane
    const float *scale, *bias;  // per output
    int64_t format, inputs, outputs;  // padded to whole CHUNKs and to STREAMS panels
} Matrix;

#define CHUNK 32        // inputs that stay together when x is staged
#define STREAMS 4       // panels read at once: one stream does not fill the memory bus
#define PREFETCH 4096   // bytes ahead, and into L2: L1 can track too few misses
// The most rows whose sums fit in registers beside four panels, and beside two.
#define ROWS_BY_FOUR (LANES == 16 ? 6 : 2)
#define ROWS_BY_TWO (LANES == 16 ? 12 : 6)

INLINE int weight_bytes(int format) { return format == FLOAT32 ? 4 : format == INT8 ? 1 : 2; }

// The weights of input `part` among those that share the vector at w.
INLINE floats widen(const char *w, int part, int format) {
    if (format == FLOAT32) return AT(w);
    if (format == FLOAT16) return load_halves(w + part * 2 * LANES);
    if (format == INT8) return load_bytes(w + part * LANES);
    return part ? (floats)(*(ints *)w & -65536) : (floats)(*(ints *)w << 16);
}

// `rows` staged rows times `panels` panels that lie `apart` panels from each other.
INLINE void tile(const Matrix *m, const float *x, float *y, int64_t first, int64_t apart, int add,
                 const int format, const int rows, const int panels) {
    const int parts = 4 / weight_bytes(format), steps = format == BFLOAT16_DOT ? 1 : parts;
    const int64_t panel_bytes = m->inputs * LANES * weight_bytes(format);
    const int64_t gap = apart * panel_bytes;
    const char *w = m->weights + first * panel_bytes;
    floats sums[ROWS_BY_TWO][STREAMS];
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++)
#pragma GCC unroll 4
        for (int p = 0; p < panels; p++) sums[r][p] = splat(0);

    for (int64_t chunk = 0; chunk < m->inputs; chunk += CHUNK, x += rows * CHUNK) {
#pragma GCC unroll 1
        for (int k = 0; k < CHUNK / parts; k++, w += 4 * LANES) {
#pragma GCC unroll 4
            for (int p = 0; p < panels; p++) __builtin_prefetch(w + p * gap + PREFETCH, 0, 1);
#pragma GCC unroll 4
            for (int part = 0; part < steps; part++) {
                floats weights[STREAMS];
#pragma GCC unroll 4
                for (int p = 0; p < panels; p++)
                    weights[p] = widen(w + p * gap, part, format == BFLOAT16_DOT ? FLOAT32 : format);
#pragma GCC unroll 12
                for (int r = 0; r < rows; r++) {
                    floats input = splat(x[r * CHUNK + k * steps + part]);
#pragma GCC unroll 4
                    for (int p = 0; p < panels; p++) {
#ifdef __AVX512BF16__
                        if (format == BFLOAT16_DOT) {
                            sums[r][p] =
                                _mm512_dpbf16_ps(sums[r][p], (__m512bh)weights[p], (__m512bh)input);
                            continue;
                        }
#endif
                        sums[r][p] = add_product(sums[r][p], weights[p], input);
                    }
                }
                // Without this the compiler loads every part first, and runs out of registers.
                __asm__ volatile("" ::: "memory");
            }
        }
    }

#pragma GCC unroll 4
    for (int p = 0; p < panels; p++) {
        const int64_t column = (first + p * apart) * LANES;
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            floats value = fma_ps(sums[r][p], AT(m->scale + column), AT(m->bias + column));
            float *out = y + r * m->outputs + column;
            if (add) value += AT(out);
            AT(out) = value;
        }
    }
}

// `tile` with its sizes as constants, which is what keeps the sums in registers.
#define TILE_CASE(n)                                                                 \
    case n:                                                                          \
        if (n <= ROWS_BY_FOUR)                                                       \
            tile(m, x, y, first, apart, add, format, n, 4);                          \
        else if (n <= ROWS_BY_TWO)                                                   \
            for (int p = 0; p < STREAMS; p += 2)                                     \
                tile(m, x, y, first + p * apart, apart, add, format, n, 2);          \
        break;
#define TILES(name, FORMAT)                                                                     \
    static void name(const Matrix *m, const float *x, float *y, int64_t first, int64_t apart,   \
                     int add, int rows) {                                                       \
        const int format = FORMAT;                                                              \
        switch (rows) {                                                                         \
            TILE_CASE(1) TILE_CASE(2) TILE_CASE(3) TILE_CASE(4) TILE_CASE(5) TILE_CASE(6)       \
            TILE_CASE(7) TILE_CASE(8) TILE_CASE(9) TILE_CASE(10) TILE_CASE(11) TILE_CASE(12)    \
        }                                                                                       \
    }
TILES(tiles_float32, FLOAT32)
TILES(tiles_bfloat16, BFLOAT16)
TILES(tiles_float16, FLOAT16)
TILES(tiles_int8, INT8)
#ifdef __AVX512BF16__
TILES(tiles_bfloat16_dot, BFLOAT16_DOT)
#else
#define tiles_bfloat16_dot 0
#endif

static void (*const TILES_OF[])(const Matrix *, const float *, float *, int64_t, int64_t, int, int) =
    {tiles_float32, tiles_bfloat16, tiles_float16, tiles_int8, tiles_bfloat16_dot};

// Rows are split evenly among the fewest tiles that hold them.
INLINE int64_t tile_rows(int64_t rows) {
    int64_t tiles = (rows + ROWS_BY_TWO - 1) / ROWS_BY_TWO;
    return (rows + tiles - 1) / tiles;
}

// Copy x to [tile][chunk][row][input]: read in order, and free of cache-set conflicts.
static void stage(const Matrix *m, const float *x, int64_t stride, int64_t width, int64_t rows,
                  float *staged) {
    const int64_t height = tile_rows(rows);
#pragma omp for
    for (int64_t row = 0; row < rows; row++) {
        const int64_t top = row / height * height, here = rows - top < height ? rows - top : height;
        float *out = staged + top * m->inputs + (row - top) * CHUNK;
        for (int64_t k = 0; k < m->inputs; k += CHUNK, out += here * CHUNK) {
            if (k + CHUNK <= width) {
                memcpy(out, x + row * stride + k, sizeof(float) * CHUNK);
            } else {
                memset(out, 0, sizeof(float) * CHUNK);
                memcpy(out, x + row * stride + k, sizeof(float) * (width - k));
            }
#ifdef __AVX512BF16__
            if (m->format == BFLOAT16_DOT)
                AT(out) = (floats)_mm512_cvtne2ps_pbh(AT(out + LANES), AT(out));
#endif
        }
    }
}

// How many steps of one thread's share have been taken, in a cache line of its own.
typedef struct {
    _Alignas(64) int64_t taken;
} Share;

// y[rows][m->outputs] = (add ? y : 0) + x·Wᵀ + bias. Every thread of a parallel region calls it.
static void matmul(const Matrix *m, const float *x, int64_t stride, int64_t width, int64_t rows,
                   float *y, int add, float *staged, Share *shares) {
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    shares[thread].taken = 0;
    stage(m, x, stride, width, rows, staged);  // which ends in a barrier
    const int64_t height = tile_rows(rows), groups = m->outputs / (LANES * STREAMS);
    // Cores can differ in speed, so a thread that has done its share helps with the others.
    for (int64_t turn = 0; turn < threads; turn++) {
        const int64_t owner = (thread + turn) % threads, start = groups * owner / threads;
        const int64_t length = groups * (owner + 1) / threads - start;
        int64_t *taken = &shares[owner].taken, step;
        // A share's panels form STREAMS unbroken runs, so prefetching never starts cold.
        while (__atomic_load_n(taken, __ATOMIC_RELAXED) < length &&
               (step = __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < length)
            for (int64_t top = 0; top < rows; top += height)
                TILES_OF[m->format](m, staged + top * m->inputs, y + top * m->outputs,
                                    start * STREAMS + step, length, add,
                                    rows - top < height ? rows - top : height);
    }
#pragma omp barrier
}
