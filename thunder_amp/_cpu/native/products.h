// Small matrix products with AVX-512, for one thread. They work on words: a float32, or a pair of bfloat16.
// With WIDENS they use no bfloat16 instruction, and multiply in float32. A product of two bfloat16 is exact in both.
#include <immintrin.h>
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

using bf16 = uint16_t;
using Word = uint32_t;

constexpr int64_t kLanes = 16;

int64_t padded(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }
__mmask16 first(int64_t count) { return count >= kLanes ? 0xffff : count <= 0 ? 0 : (1u << count) - 1; }
__mmask32 first_of_32(int64_t count) { return (uint64_t{1} << std::clamp<int64_t>(count, 0, 32)) - 1; }

// This thread's working memory. It is of the size of a core's cache, and stays in it from call to call.
Word* thread_memory(int64_t words) {
  thread_local std::vector<Word> memory;
  memory.resize(std::max<size_t>(memory.size(), words + kLanes));
  return memory.data() + -(reinterpret_cast<uintptr_t>(memory.data()) / sizeof(Word)) % kLanes;
}

__m512 widened(const bf16* from, __mmask16 lanes = 0xffff) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(lanes, from)), 16));
}

// A pair's first and second number.
__m512 low_of(__m512i pairs) { return _mm512_castsi512_ps(_mm512_slli_epi32(pairs, 16)); }
__m512 high_of(__m512i pairs) { return _mm512_castsi512_ps(pairs & _mm512_set1_epi32(0xffff0000)); }

#ifndef WIDENS
constexpr bool kWidens = false;

__m256i narrowed(__m512 x) { return (__m256i)_mm512_cvtneps_pbh(x); }
__m512 rounded(__m512 x) { return low_of(_mm512_cvtepu16_epi32(narrowed(x))); }
__m512 add_pairs(__m512 sum, __m512i a, __m512i b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#else
constexpr bool kWidens = true;

// The high half of each word is then the nearest bfloat16, the even one in a tie.
__m512i carried(__m512 x) {
  const __m512i bits = _mm512_castps_si512(x), sum = _mm512_add_epi32(bits, _mm512_set1_epi32(0x7fff));
  const __mmask16 odd = _mm512_test_epi32_mask(bits, _mm512_set1_epi32(0x10000));
  return _mm512_mask_set1_epi32(_mm512_mask_add_epi32(sum, odd, sum, _mm512_set1_epi32(1)),
                                _mm512_cmp_ps_mask(x, x, _CMP_UNORD_Q), 0x7fc00000);
}

__m256i narrowed(__m512 x) {
  const __m256i high_halves = _mm256_set_epi16(31, 29, 27, 25, 23, 21, 19, 17, 15, 13, 11, 9, 7, 5, 3, 1);
  return _mm512_castsi512_si256(_mm512_permutexvar_epi16(_mm512_castsi256_si512(high_halves), carried(x)));
}

__m512 rounded(__m512 x) { return high_of(carried(x)); }

__m512 add_pairs(__m512 sum, __m512i a, __m512i b) {
  return _mm512_fmadd_ps(low_of(a), low_of(b), _mm512_fmadd_ps(high_of(a), high_of(b), sum));
}
#endif

void store_rounded(bf16* to, __m512 x, __mmask16 lanes = 0xffff) { _mm256_mask_storeu_epi16(to, lanes, narrowed(x)); }

__m512 add_product(__m512 sum, const float* a, __m512i b) {
  return _mm512_fmadd_ps(_mm512_set1_ps(*a), _mm512_castsi512_ps(b), sum);
}

Word pair_at(const bf16* from) {
  Word pair;
  std::memcpy(&pair, from, sizeof pair);
  return pair;
}

__m512 add_product(__m512 sum, const bf16* a, __m512i b) { return add_pairs(sum, _mm512_set1_epi32(pair_at(a)), b); }

// The left factor of a product: where its word (row, step) lies.
template <class T>
struct Left {
  const T* data;
  int64_t row, step;
  Left from(int64_t first_row) const { return {data + first_row * row, row, step}; }
};

template <int Rows, int Vectors, class T>
void tile(Left<T> a, const Word* b, int64_t b_step, int64_t steps, float* c, int64_t c_row, bool add) {
  __m512 sums[Rows][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i)
    sums[i / Vectors][i % Vectors] = _mm512_maskz_loadu_ps(-add, c + i / Vectors * c_row + i % Vectors * kLanes);
  for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row)
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        sums[row][v] = add_product(sums[row][v], a.data + row * a.row + step * a.step,
                                   _mm512_loadu_si512(b + step * b_step + v * kLanes));
  }
#pragma GCC unroll 24
  for (int i = 0; i < Rows * Vectors; ++i)
    _mm512_storeu_ps(c + i / Vectors * c_row + i % Vectors * kLanes, sums[i / Vectors][i % Vectors]);
}

template <int Vectors, class T>
void panel(Left<T> a, const Word* b, int64_t b_step, int64_t rows, int64_t steps, float* c, int64_t c_row, bool add) {
  constexpr int kRows = Vectors == 4 ? 4 : 8;
  int64_t row = 0;
  for (; row + kRows <= rows; row += kRows)
    tile<kRows, Vectors>(a.from(row), b, b_step, steps, c + row * c_row, c_row, add);
  for (; row < rows; ++row) tile<1, Vectors>(a.from(row), b, b_step, steps, c + row * c_row, c_row, add);
}

// c = a b, or c += a b. Each step takes a column of a's words and a row of b's. `columns` is a multiple of 16.
template <class T>
void multiply(Left<T> a, const Word* b, int64_t b_step, int64_t rows, int64_t columns, int64_t steps, float* c,
              int64_t c_row, bool add) {
  int64_t at = 0;
  for (; at + 4 * kLanes <= columns; at += 4 * kLanes) panel<4>(a, b + at, b_step, rows, steps, c + at, c_row, add);
  for (; at + 2 * kLanes <= columns; at += 2 * kLanes) panel<2>(a, b + at, b_step, rows, steps, c + at, c_row, add);
  if (at < columns) panel<1>(a, b + at, b_step, rows, steps, c + at, c_row, add);
}

// A matrix as a right factor: each row is interleaved with the next. Zeros fill what is missing.
void pair_rows(const bf16* from, int64_t stride, int64_t rows, int64_t columns, Word* to, int64_t to_step) {
  const __m512i low = _mm512_mullo_epi32(_mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0),
                                         _mm512_set1_epi32(0x10001)) | _mm512_set1_epi32(32 << 16);
  const __m512i high = _mm512_add_epi16(low, _mm512_set1_epi16(kLanes));
  for (int64_t row = 0; row < rows; row += 2, from += 2 * stride, to += to_step)
    for (int64_t i = 0; i < columns; i += 2 * kLanes) {
      const __mmask32 lanes = first_of_32(columns - i);
      const __m512i even = _mm512_maskz_loadu_epi16(lanes, from + i);
      const __m512i odd = _mm512_maskz_loadu_epi16(row + 1 < rows ? lanes : 0, from + stride + i);
      _mm512_storeu_si512(to + i, _mm512_permutex2var_epi16(even, low, odd));
      if (i + kLanes < columns) _mm512_storeu_si512(to + i + kLanes, _mm512_permutex2var_epi16(even, high, odd));
    }
}

// Transposes a matrix of words whose rows are `stride` elements apart. Zeros pad each new row to a multiple of 16.
template <class T>
void transpose(const T* from, int64_t stride, int64_t rows, int64_t words, Word* to, int64_t to_step) {
  const __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
  for (int64_t row = 0; row < rows; row += kLanes)
    for (int64_t word = 0; word < words; word += kLanes) {
      const T* corner = from + row * stride + word * (sizeof(Word) / sizeof(T));
      __m512i square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        square[i] = _mm512_maskz_loadu_epi32(row + i < rows ? first(words - word) : 0, corner + i * stride);
#pragma GCC unroll 4
      for (int round = 0; round < 4; ++round) {  // four perfect shuffles transpose it
        __m512i mixed[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          mixed[i] = _mm512_permutex2var_epi32(square[i / 2], i % 2 ? high : low, square[i / 2 + kLanes / 2]);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) square[i] = mixed[i];
      }
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        if (word + i < words) _mm512_storeu_si512(to + (word + i) * to_step + row, square[i]);
    }
}

}  // namespace
