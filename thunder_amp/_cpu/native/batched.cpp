// A batch of small float32 products. The result is contiguous, and b's rows or its columns are.
#include "products.h"

namespace {

struct Matrices {
  const float* data;
  int64_t batch, row, column;  // strides
};

struct Problem {
  int64_t batches, rows, inner, columns, threads;
  Matrices a, b;
  float* out;
  float* scratch;  // for each thread, (inner + kRows) rows of padded(columns)
};

constexpr int64_t kRows = 16;

void product(const Problem& p, int64_t batch, float* scratch) {
  const int64_t width = padded(p.columns);
  const float* b = p.b.data + batch * p.b.batch;
  Word* right = reinterpret_cast<Word*>(scratch);
  if (p.b.column != 1) {
    transpose(b, p.b.column, p.columns, p.inner, right, width);
  } else {
    for (int64_t row = 0; row < p.inner; ++row)
      for (int64_t i = 0; i < width; i += kLanes)
        _mm512_storeu_ps(right + row * width + i, _mm512_maskz_loadu_ps(first(p.columns - i), b + row * p.b.row + i));
  }
  const Left<float> left{p.a.data + batch * p.a.batch, p.a.row, p.a.column};
  float* out = p.out + batch * p.rows * p.columns;
  if (width == p.columns) return multiply(left, right, width, p.rows, width, p.inner, out, width, false);
  float* wide = scratch + p.inner * width;
  for (int64_t row = 0; row < p.rows; row += kRows) {
    const int64_t count = std::min(kRows, p.rows - row);
    multiply(left.from(row), right, width, count, width, p.inner, wide, width, false);
    for (int64_t i = 0; i < count; ++i) std::copy_n(wide + i * width, p.columns, out + (row + i) * p.columns);
  }
}

}  // namespace

extern "C" void batched(const void* problem) {
  const Problem& p = *static_cast<const Problem*>(problem);
#pragma omp parallel for num_threads(p.threads)
  for (int64_t batch = 0; batch < p.batches; ++batch)
    product(p, batch, p.scratch + omp_get_thread_num() * (p.inner + kRows) * padded(p.columns));
}
