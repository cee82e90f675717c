// A linear layer's products for a batch of few rows. Memory bounds them, so they read the weight as it lies, and take
// their casts along: the forward may read a float32 weight, and the backward writes the float32 gradient.
// All matrices are contiguous.
#include "products.h"

namespace {

constexpr int64_t kMostRows = 64;

void round_block(const float* from, bf16* to, int64_t stride, int64_t rows, int64_t columns) {
  for (int64_t row = 0; row < rows * stride; row += stride)
    for (int64_t i = 0; i < columns; i += kLanes)
      store_rounded(to + row + i, _mm512_maskz_loadu_ps(first(columns - i), from + row + i), first(columns - i));
}

template <class T>
void prefetch(const T* from, int64_t count) {
  for (size_t i = 0; i < count * sizeof(T); i += 64) _mm_prefetch(reinterpret_cast<const char*>(from) + i, _MM_HINT_T1);
}

// For the fewest rows, as in decoding: each lane sums a part of one output.
template <int Rows>
void dot_products(const bf16* x, const bf16* weight, int64_t inputs, int64_t count, float* by_row) {
  constexpr int kTogether = 4;
  for (int64_t output = 0; output < count; output += kTogether) {
    __m512 sums[kTogether][Rows] = {};
    const bf16* ahead = weight + (output + kTogether) * inputs;
    for (int64_t i = 0; i < inputs; i += 2 * kLanes) {
      const __mmask16 lanes = first((inputs - i) / 2);
#pragma GCC unroll 4
      for (int j = 0; j < kTogether; ++j) {
        const bf16* part = weight + (output + j) * inputs + i;
        _mm_prefetch(reinterpret_cast<const char*>(ahead + i * kTogether + j * 2 * kLanes), _MM_HINT_T1);
        const __m512i w = _mm512_maskz_loadu_epi32(output + j < count ? lanes : 0, part);
#pragma GCC unroll 4
        for (int row = 0; row < Rows; ++row)
          sums[j][row] = add_pairs(sums[j][row], w, _mm512_maskz_loadu_epi32(lanes, x + row * inputs + i));
      }
    }
#pragma GCC unroll 16
    for (int k = 0; k < kTogether * Rows; ++k)
      by_row[k % Rows * kLanes + output + k / Rows] = _mm512_reduce_add_ps(sums[k / Rows][k % Rows]);
  }
}

using DotProducts = void(const bf16*, const bf16*, int64_t, int64_t, float*);
constexpr DotProducts* kDotProducts[] = {dot_products<1>, dot_products<2>, dot_products<3>, dot_products<4>};

struct Linear {
  int64_t rows, inputs, outputs, threads;  // `inputs` is even
  const bf16* x;
  const float* weight;  // or null
  bf16* copy;           // of the weight. It is read if there is no weight, and otherwise written unless it is null.
  const bf16* bias;     // or null
  bf16* out;
};

}  // namespace

// out = x weight^T + bias
extern "C" void linear(const void* problem) {
  const Linear& p = *static_cast<const Linear*>(problem);
  const int64_t width = padded(p.rows), steps = p.inputs / 2;
  const bool by_dots = p.rows <= 8;
  // Fetching the next block and multiplying this one take short turns, so that they overlap.
  const int64_t stretch = 4 * kLanes;
#pragma omp parallel num_threads(p.threads)
  {
    Word* columns = thread_memory((width + kLanes) * steps);
    if (!by_dots) transpose(p.x, p.inputs, p.rows, steps, columns, width);
#pragma omp for
    for (int64_t at = 0; at < p.outputs; at += kLanes) {
      const int64_t count = std::min(kLanes, p.outputs - at);
      bf16* block = p.copy ? p.copy + at * p.inputs : reinterpret_cast<bf16*>(columns + steps * width);
      alignas(64) float by_output[kLanes * kMostRows], by_row[kMostRows * kLanes];
      for (int64_t start = 0; start < p.inputs; start += stretch) {
        const int64_t length = std::min(stretch, p.inputs - start);
        const int64_t ahead = (at + kLanes) * p.inputs + start * kLanes;
        if (p.weight)
          prefetch(p.weight + ahead, length * kLanes);
        else if (!by_dots)
          prefetch(p.copy + ahead, length * kLanes);
        if (p.weight) round_block(p.weight + at * p.inputs + start, block + start, p.inputs, count, length);
        if (!by_dots)
          multiply<bf16>({block + start, p.inputs, 2}, columns + start / 2 * width, width, count, width, length / 2,
                         by_output, width, start > 0);
      }
      for (int64_t row = 0; by_dots && row < p.rows; row += 4)
        kDotProducts[std::min<int64_t>(4, p.rows - row) - 1](p.x + row * p.inputs, block, p.inputs, count,
                                                             by_row + row * kLanes);
      if (!by_dots) transpose(by_output, width, count, p.rows, reinterpret_cast<Word*>(by_row), kLanes);
      const __m512 bias = p.bias ? widened(p.bias + at, first(count)) : _mm512_setzero_ps();
      for (int64_t row = 0; row < p.rows; ++row)
        store_rounded(p.out + row * p.outputs + at, _mm512_load_ps(by_row + row * kLanes) + bias, first(count));
    }
  }
}

// out = grad^T x, rounded to bfloat16 and stored as float32.
extern "C" void weight_gradient(const bf16* grad, const bf16* x, float* out, int64_t rows, int64_t inputs,
                                int64_t outputs, int64_t threads) {
  constexpr int64_t kHeight = 8, kWidth = 16 * kLanes;  // small, so that memory is written while the products run
  const int64_t width = padded(inputs), steps = (rows + 1) / 2;
#pragma omp parallel num_threads(threads)
  {
    Word* right = thread_memory(steps * (width + kLanes));
    Word* left = right + steps * width;
    pair_rows(x, inputs, rows, inputs, right, width);
#pragma omp for
    for (int64_t at = 0; at < outputs; at += kHeight) {
      const int64_t count = std::min(kHeight, outputs - at);
      pair_rows(grad + at, outputs, rows, count, left, kLanes);
      for (int64_t start = 0; start < inputs; start += kWidth) {
        const int64_t length = std::min(kWidth, inputs - start);
        alignas(64) float sums[kHeight * kWidth];
        const Left<bf16> transposed{reinterpret_cast<bf16*>(left), 2, 2 * kLanes};
        multiply(transposed, right + start, width, count, padded(length), steps, sums, kWidth, false);
        for (int64_t row = 0; row < count; ++row)
          for (int64_t i = 0; i < length; i += kLanes) {
            float* to = out + (at + row) * inputs + start + i;
            _mm512_mask_storeu_ps(to, first(length - i), rounded(_mm512_load_ps(sums + row * kWidth + i)));
          }
      }
    }
  }
}
