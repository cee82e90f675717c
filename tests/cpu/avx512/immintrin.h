// The AVX-512 instructions of our kernels in plain C++, so that any CPU can test them. It hides the compiler's header.
#pragma once
#include <cmath>
#include <cstdint>
#include <cstring>
#include <initializer_list>

typedef float __m512 __attribute__((vector_size(64), may_alias, aligned(4)));
typedef long long __m512i __attribute__((vector_size(64), may_alias, aligned(4)));
typedef long long __m256i __attribute__((vector_size(32), may_alias, aligned(4)));
typedef uint32_t Words __attribute__((vector_size(64)));
typedef uint16_t Halves __attribute__((vector_size(64)));
typedef uint16_t FewHalves __attribute__((vector_size(32)));
using __m512bh = Words;
using __mmask16 = uint16_t;
using __mmask32 = uint32_t;

enum { _MM_HINT_T0, _MM_HINT_T1, _MM_FROUND_TO_NEAREST_INT, _MM_FROUND_NO_EXC, _CMP_UNORD_Q, _CMP_NLT_UQ };

// Unrolled tiles call these thousands of times over, which would take minutes to compile inline.
#define APART inline __attribute__((noinline))

template <class Vector, class Lane>
APART Vector by_lane(Lane lane) {
  Vector result;
  for (unsigned i = 0; i < sizeof result / sizeof result[0]; ++i) result[i] = lane(i);
  return result;
}

template <class Test>
APART __mmask16 mask_of(Test test) {
  __mmask16 mask = 0;
  for (int i = 0; i < 16; ++i) mask |= bool(test(i)) << i;
  return mask;
}

// As on the real CPU, a lane outside the mask is never touched.
template <int LaneBytes, int Lanes>
APART void copy_lanes(void* to, const void* from, uint32_t mask) {
  for (int i = 0; i < Lanes; ++i)
    if (mask >> i & 1) std::memcpy((char*)to + i * LaneBytes, (const char*)from + i * LaneBytes, LaneBytes);
}

template <class Vector, int LaneBytes>
Vector load_lanes(const void* from, uint32_t mask) {
  Vector result = {};
  copy_lanes<LaneBytes, sizeof result / LaneBytes>(&result, from, mask);
  return result;
}

template <class T>
T* aligned(T* address) {
  if (reinterpret_cast<uintptr_t>(address) % 64) __builtin_trap();
  return address;
}

template <class Vector>
Vector from_last_to_first(std::initializer_list<int> lanes) {
  return by_lane<Vector>([&](int i) { return lanes.end()[-1 - i]; });
}

// Memory
inline void _mm_prefetch(const void*, int) {}
inline __m512 _mm512_loadu_ps(const void* from) { return *(const __m512*)from; }
inline __m512 _mm512_load_ps(const void* from) { return _mm512_loadu_ps(aligned(from)); }
inline __m512i _mm512_loadu_si512(const void* from) { return load_lanes<__m512i, 64>(from, 1); }
inline __m512i _mm512_load_si512(const void* from) { return *(const __m512i*)aligned(from); }
inline __m512 _mm512_maskz_loadu_ps(__mmask16 k, const void* from) { return load_lanes<__m512, 4>(from, k); }
inline __m512i _mm512_maskz_loadu_epi32(__mmask16 k, const void* from) { return load_lanes<__m512i, 4>(from, k); }
inline __m512i _mm512_maskz_loadu_epi16(__mmask32 k, const void* from) { return load_lanes<__m512i, 2>(from, k); }
inline __m256i _mm256_maskz_loadu_epi16(__mmask16 k, const void* from) { return load_lanes<__m256i, 2>(from, k); }
inline void _mm512_storeu_ps(void* to, __m512 x) { std::memcpy(to, &x, 64); }
inline void _mm512_store_ps(void* to, __m512 x) { _mm512_storeu_ps(aligned(to), x); }
inline void _mm512_storeu_si512(void* to, __m512i x) { std::memcpy(to, &x, 64); }
inline void _mm512_mask_storeu_ps(void* to, __mmask16 k, __m512 x) { copy_lanes<4, 16>(to, &x, k); }
inline void _mm512_mask_storeu_epi16(void* to, __mmask32 k, __m512i x) { copy_lanes<2, 32>(to, &x, k); }
inline void _mm256_mask_storeu_epi16(void* to, __mmask16 k, __m256i x) { copy_lanes<2, 16>(to, &x, k); }

// Constants and casts
#define _mm512_set_epi32(...) ((__m512i)from_last_to_first<Words>({__VA_ARGS__}))
#define _mm256_set_epi16(...) ((__m256i)from_last_to_first<FewHalves>({__VA_ARGS__}))
inline __m512 _mm512_setzero_ps() { return __m512{}; }
inline __m512 _mm512_set1_ps(float x) { return x - __m512{}; }
inline __m512i _mm512_set1_epi32(uint32_t x) { return (__m512i)(x + Words{}); }
inline __m512i _mm512_set1_epi16(uint16_t x) { return (__m512i)(x + Halves{}); }
inline __m512 _mm512_castsi512_ps(__m512i x) { return (__m512)x; }
inline __m512i _mm512_castps_si512(__m512 x) { return (__m512i)x; }
inline __m256i _mm512_castsi512_si256(__m512i x) { return __m256i{x[0], x[1], x[2], x[3]}; }
inline __m512i _mm512_castsi256_si512(__m256i x) { return __m512i{x[0], x[1], x[2], x[3]}; }
inline __m512i _mm512_cvtepu16_epi32(__m256i x) { return (__m512i)__builtin_convertvector((FewHalves)x, Words); }

// Whole numbers
inline __m512i _mm512_add_epi16(__m512i a, __m512i b) { return (__m512i)((Halves)a + (Halves)b); }
inline __m512i _mm512_add_epi32(__m512i a, __m512i b) { return (__m512i)((Words)a + (Words)b); }
inline __m512i _mm512_mullo_epi32(__m512i a, __m512i b) { return (__m512i)((Words)a * (Words)b); }
inline __m512i _mm512_slli_epi32(__m512i x, int bits) { return (__m512i)((Words)x << bits); }
inline __mmask16 _mm512_test_epi32_mask(__m512i a, __m512i b) {
  return mask_of([&](int i) { return ((Words)(a & b))[i]; });
}

// Choosing lanes
template <class Vector>
Vector replaced(Vector old, __mmask16 k, Vector x) {
  copy_lanes<4, 16>(&old, &x, k);
  return old;
}
template <class Vector>
__m512i picked(Vector a, Vector index, Vector b) {
  constexpr int kCount = sizeof a / sizeof a[0];
  return (__m512i)by_lane<Vector>([&](int i) { return (index[i] & kCount ? b : a)[index[i] % kCount]; });
}
inline __m512 _mm512_mask_mov_ps(__m512 old, __mmask16 k, __m512 x) { return replaced(old, k, x); }
inline __m512i _mm512_mask_set1_epi32(__m512i old, __mmask16 k, int x) { return replaced(old, k, _mm512_set1_epi32(x)); }
inline __m512i _mm512_mask_add_epi32(__m512i old, __mmask16 k, __m512i a, __m512i b) {
  return replaced(old, k, _mm512_add_epi32(a, b));
}
inline __m512i _mm512_permutex2var_epi32(__m512i a, __m512i at, __m512i b) { return picked((Words)a, (Words)at, (Words)b); }
inline __m512i _mm512_permutex2var_epi16(__m512i a, __m512i at, __m512i b) {
  return picked((Halves)a, (Halves)at, (Halves)b);
}
inline __m512i _mm512_permutexvar_epi16(__m512i at, __m512i x) { return _mm512_permutex2var_epi16(x, at, x); }

// Float32
inline __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  return by_lane<__m512>([&](int i) { return std::fma(a[i], b[i], c[i]); });
}
inline __m512 _mm512_max_ps(__m512 a, __m512 b) { return by_lane<__m512>([&](int i) { return a[i] > b[i] ? a[i] : b[i]; }); }
inline __m512 _mm512_min_ps(__m512 a, __m512 b) { return by_lane<__m512>([&](int i) { return a[i] < b[i] ? a[i] : b[i]; }); }
inline __m512 _mm512_sqrt_ps(__m512 x) { return by_lane<__m512>([&](int i) { return std::sqrt(x[i]); }); }
inline __m512 _mm512_roundscale_ps(__m512 x, int) { return by_lane<__m512>([&](int i) { return std::nearbyint(x[i]); }); }
inline __m512 _mm512_maskz_scalef_ps(__mmask16 k, __m512 x, __m512 power) {
  return by_lane<__m512>([&](int i) { return k >> i & 1 ? x[i] * std::exp2(std::floor(power[i])) : 0; });
}
inline __mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int test) {
  return mask_of([&](int i) { return test == _CMP_UNORD_Q ? std::isunordered(a[i], b[i]) : !(a[i] < b[i]); });
}
APART float _mm512_reduce_add_ps(__m512 x) {
  for (int i = 15; i > 0; --i) x[i - 1] += x[i];
  return x[0];
}
APART float _mm512_reduce_max_ps(__m512 x) {
  for (int i = 15; i > 0; --i) x[i - 1] = x[i - 1] > x[i] ? x[i - 1] : x[i];
  return x[0];
}

// Bfloat16. These instructions take subnormal numbers for zero.
inline Words flushed(Words bits) { return (bits & 0x7f800000) != 0 ? bits : bits & 0x80000000; }
APART __m256i _mm512_cvtneps_pbh(__m512 x) {
  const Words bits = flushed((Words)x), nearest = bits + 0x7fff + (bits >> 16 & 1);
  return (__m256i)__builtin_convertvector((x == x ? nearest : bits | 0x400000) >> 16, FewHalves);
}
APART __m512 _mm512_dpbf16_ps(__m512 sum, Words a, Words b) {
  sum = _mm512_fmadd_ps((__m512)flushed(a & 0xffff0000), (__m512)flushed(b & 0xffff0000), sum);
  return _mm512_fmadd_ps((__m512)flushed(a << 16), (__m512)flushed(b << 16), sum);
}
