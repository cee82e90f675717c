// A linear layer's products for a batch of few rows. Memory bounds them, so each takes its cast along: the forward
// reads the float32 weight, and the backward writes the float32 gradient. All matrices are contiguous.
#include "products.h"

namespace {

constexpr int64_t kMostRows = 64;

void store_rounded(bf16* to, __m512 x, __mmask16 lanes) {
  _mm256_mask_storeu_epi16(to, lanes, (__m256i)_mm512_cvtneps_pbh(x));
}

}  // namespace

// out = x weight^T + bias. `copy` gets the rounded weight, unless it is null. `inputs` is even.
// `scratch` has (kMostRows + kLanes) * padded(inputs) / 2 words for each thread.
extern "C" void linear(const bf16* x, const float* weight, const bf16* bias, bf16* out, bf16* copy, Word* scratch,
                       int64_t rows, int64_t inputs, int64_t outputs, int64_t threads) {
  const int64_t width = padded(rows), steps = inputs / 2;
#pragma omp parallel num_threads(threads)
  {
    Word* columns = scratch + omp_get_thread_num() * (kMostRows + kLanes) * padded(inputs) / 2;
    transpose(x, inputs, rows, steps, columns, width);
#pragma omp for
    for (int64_t at = 0; at < outputs; at += kLanes) {
      const int64_t count = std::min(kLanes, outputs - at), elements = count * inputs;
      bf16* rounded = copy ? copy + at * inputs : reinterpret_cast<bf16*>(columns + steps * width);
      for (int64_t i = 0; i < elements; i += kLanes) {
        const __mmask16 lanes = first(elements - i);
        store_rounded(rounded + i, _mm512_maskz_loadu_ps(lanes, weight + at * inputs + i), lanes);
      }
      alignas(64) float by_output[kLanes * kMostRows], by_row[kMostRows * kLanes];
      multiply<bf16>({rounded, inputs, 2}, columns, width, count, width, steps, by_output, width, false);
      transpose(by_output, width, count, rows, reinterpret_cast<Word*>(by_row), kLanes);
      const __m512 added = bias ? widened(bias + at, first(count)) : _mm512_setzero_ps();
      for (int64_t row = 0; row < rows; ++row)
        store_rounded(out + row * outputs + at, _mm512_load_ps(by_row + row * kLanes) + added, first(count));
    }
  }
}

// out = grad^T x, rounded to bfloat16 and stored as float32.
// `scratch` has kMostRows * (padded(inputs) + padded(outputs)) words for each thread.
extern "C" void weight_gradient(const bf16* grad, const bf16* x, float* out, Word* scratch, int64_t rows,
                                int64_t inputs, int64_t outputs, int64_t threads) {
  constexpr int64_t kBlock = 8;
  const int64_t width = padded(inputs), height = padded(outputs), steps = (rows + 1) / 2;
#pragma omp parallel num_threads(threads)
  {
    Word* right = scratch + omp_get_thread_num() * kMostRows * (width + height);
    Word* left = right + steps * width;
    float* sums = reinterpret_cast<float*>(left + steps * height);
    pair_rows(x, inputs, rows, inputs, right, width);
    pair_rows(grad, outputs, rows, outputs, left, height);
#pragma omp for
    for (int64_t at = 0; at < outputs; at += kBlock) {
      const int64_t count = std::min(kBlock, outputs - at);
      multiply<bf16>({reinterpret_cast<bf16*>(left + at), 2, 2 * height}, right, width, count, width, steps, sums,
                     width, false);
      for (int64_t row = 0; row < count; ++row)
        for (int64_t i = 0; i < inputs; i += kLanes) {
          const __m256i rounded = (__m256i)_mm512_cvtneps_pbh(_mm512_loadu_ps(sums + row * width + i));
          const __m512i wide = _mm512_slli_epi32(_mm512_cvtepu16_epi32(rounded), 16);
          _mm512_mask_storeu_epi32(out + (at + row) * inputs + i, first(inputs - i), wide);
        }
    }
  }
}
