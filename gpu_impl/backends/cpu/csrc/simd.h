// One vector type and a few operations on it, for AVX-512 and AVX2.
#pragma once
#include <immintrin.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

#ifdef __AVX512F__
#define LANES 16
#define SIMD(name) _mm512_##name
#else
#define LANES 8
#define SIMD(name) _mm256_##name
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define AT(pointer) (*(floats *)(pointer))
#define splat SIMD(set1_ps)
#define fma_ps SIMD(fmadd_ps)

INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

#ifdef __AVX512F__
INLINE floats load_halves(const char *p) { return _mm512_cvtph_ps(_mm256_loadu_si256((void *)p)); }
INLINE floats load_bytes(const char *p) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((void *)p)));
}
INLINE float sum_lanes(floats v) { return _mm512_reduce_add_ps(v); }
INLINE floats add_product(floats sum, floats a, floats b) { return fma_ps(a, b, sum); }
#else
INLINE floats load_halves(const char *p) { return _mm256_cvtph_ps(_mm_loadu_si128((void *)p)); }
INLINE floats load_bytes(const char *p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((void *)p)));
}
INLINE float sum_lanes(floats v) {
    __m128 half = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    half += _mm_movehl_ps(half, half);
    return half[0] + half[1];
}
// Left to choose the instruction, gcc moves sums among the 16 registers until some spill.
INLINE floats add_product(floats sum, floats a, floats b) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
#endif

// e^x = 2^n e^r with |r| <= ln(2)/2, to float32's precision. NaN stays NaN.
INLINE floats exp_lanes(floats x) {
    x = SIMD(min_ps)(splat(88), SIMD(max_ps)(splat(-80), x));
    ints n = (ints)SIMD(cvtps_epi32)(x * 1.44269504f);
    floats whole = __builtin_convertvector(n, floats);
    floats r = fma_ps(whole, splat(2.12194440e-4f), fma_ps(whole, splat(-0.693359375f), x));
    static const float taylor[] = {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1, 1};
    floats series = splat(1 / 5040.f);
    for (int i = 0; i < 7; i++) series = fma_ps(series, r, splat(taylor[i]));
    return series * (floats)((n + 127) << 23);
}
