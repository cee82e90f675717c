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

struct Linear {
  int64_t rows, inputs, outputs, threads;  // `inputs` is even
  const bf16* x;
  const float* weight;  // or null
  bf16* copy;           // of the weight. It is read if there is no weight, and otherwise written unless it is null.
  const bf16* bias;     // or null
  bf16* out;
};

// For the fewest rows, as in decoding: each lane sums a part of one output. `weight` begins at output `at`.
// A core reads memory fastest from several places that lie far apart, so the outputs are cut into so many streams.
template <int Rows>
void dot_products(const Linear& p, const bf16* weight, int64_t at, int64_t count) {
  constexpr int kStreams = std::min(8, 16 / Rows), kAhead = 2048 / kStreams;
  const int64_t length = (count + kStreams - 1) / kStreams, inputs = p.inputs;
  for (int64_t step = 0; step < length; ++step) {
    const auto output_of = [&](int stream) { return std::min(stream * length + step, count - 1); };
    __m512 sums[kStreams][Rows] = {};
    for (int64_t i = 0; i < inputs; i += 2 * kLanes) {
      const __mmask16 lanes = first((inputs - i) / 2);
#pragma GCC unroll 8
      for (int stream = 0; stream < kStreams; ++stream) {
        const bf16* part = weight + output_of(stream) * inputs + i;
        _mm_prefetch(part + kAhead, _MM_HINT_T0);
        const __m512i w = _mm512_maskz_loadu_epi32(lanes, part);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row)
          sums[stream][row] = add_pairs(sums[stream][row], w, _mm512_maskz_loadu_epi32(lanes, p.x + row * inputs + i));
      }
    }
#pragma GCC unroll 16
    for (int k = 0; k < kStreams * Rows; ++k) {
      const int64_t output = at + output_of(k / Rows);
      __m512 total = _mm512_set1_ps(_mm512_reduce_add_ps(sums[k / Rows][k % Rows]));
      if (p.bias) total += widened(p.bias + output, 1);
      store_rounded(p.out + k % Rows * p.outputs + output, total, 1);
    }
  }
}

using DotProducts = void(const Linear&, const bf16*, int64_t, int64_t);
constexpr DotProducts* kDotProducts[] = {dot_products<1>, dot_products<2>, dot_products<3>, dot_products<4>,
                                         dot_products<5>, dot_products<6>, dot_products<7>, dot_products<8>};

// One thread's part of a product, sixteen outputs at a time. It rounds those of a float32 weight first.
void by_blocks(const Linear& p, bool by_dots) {
  const int64_t width = padded(p.rows), steps = p.inputs / 2;
  // Fetching the next block and multiplying this one take short turns, so that they overlap.
  const int64_t stretch = 4 * kLanes;
  Word* columns = thread_memory((width + kLanes) * steps);
  if (!by_dots) transpose(p.x, p.inputs, p.rows, steps, columns, width);
#pragma omp for nowait
  for (int64_t at = 0; at < p.outputs; at += kLanes) {
    const int64_t count = std::min(kLanes, p.outputs - at);
    bf16* block = p.copy ? p.copy + at * p.inputs : reinterpret_cast<bf16*>(columns + steps * width);
    alignas(64) float by_output[kLanes * kMostRows], by_row[kMostRows * kLanes];
    for (int64_t start = 0; start < p.inputs; start += stretch) {
      const int64_t length = std::min(stretch, p.inputs - start);
      const int64_t ahead = (at + kLanes) * p.inputs + start * kLanes;
      if (p.weight) {
        prefetch(p.weight + ahead, length * kLanes);
        round_block(p.weight + at * p.inputs + start, block + start, p.inputs, count, length);
      } else {
        prefetch(p.copy + ahead, length * kLanes);
      }
      if (!by_dots)
        multiply<bf16>({block + start, p.inputs, 2}, columns + start / 2 * width, width, count, width, length / 2,
                       by_output, width, start > 0);
    }
    if (by_dots) {
      kDotProducts[p.rows - 1](p, block, at, count);
      continue;
    }
    transpose(by_output, width, count, p.rows, reinterpret_cast<Word*>(by_row), kLanes);
    const __m512 bias = p.bias ? widened(p.bias + at, first(count)) : _mm512_setzero_ps();
    for (int64_t row = 0; row < p.rows; ++row)
      store_rounded(p.out + row * p.outputs + at, _mm512_load_ps(by_row + row * kLanes) + bias, first(count));
  }
}

}  // namespace

// out = x weight^T + bias
extern "C" void linear(const void* problem) {
  const Linear& p = *static_cast<const Linear*>(problem);
  const bool by_dots = p.rows <= static_cast<int64_t>(std::size(kDotProducts));
#pragma omp parallel num_threads(p.threads)
  if (by_dots && !p.weight) {
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const int64_t at = p.outputs * thread / threads, end = p.outputs * (thread + 1) / threads;
    kDotProducts[p.rows - 1](p, p.copy + at * p.inputs, at, end - at);
  } else {
    by_blocks(p, by_dots);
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
