// The sums of a batch norm in training, and its backward. An image has a row of bfloat16 channels for each pixel.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

using bf16 = uint16_t;

// So many rows are summed in float32, and those sums in float64.
constexpr int64_t kRows = 32;

float widened(bf16 x) {
  const uint32_t bits = uint32_t{x} << 16;
  float result;
  std::memcpy(&result, &bits, sizeof result);
  return result;
}

bf16 narrowed(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A number near a channel's others. Squares that are taken about it do not cancel.
float origin(bf16 x) { return (x & 0x7f80) == 0x7f80 ? 0 : widened(x); }

struct Shape {
  int64_t rows, channels, threads;
};

// Two sums for each channel. `add(first_row, last_row, floats, sums)` may use three rows of floats as it likes.
template <class Add>
std::vector<double> channel_sums(const Shape& s, Add add) {
  const int64_t width = 2 * s.channels;
  std::vector<double> sums(s.threads * width);
#pragma omp parallel num_threads(s.threads)
  {
    std::vector<float> floats(3 * s.channels);
    std::vector<double> own(width);
#pragma omp for schedule(static) nowait
    for (int64_t row = 0; row < s.rows; row += kRows) {
      std::fill(floats.begin(), floats.end(), 0.0f);
      add(row, std::min(row + kRows, s.rows), floats.data(), own.data());
    }
    std::copy(own.begin(), own.end(), sums.begin() + omp_get_thread_num() * width);
  }
  for (size_t i = width; i < sums.size(); ++i) sums[i % width] += sums[i];
  return sums;
}

struct Statistics {
  Shape shape;
  const bf16* x;
  const float *weight, *bias;
  float *running_mean, *running_variance;  // or null
  float *mean, *inverse_deviation, *factor, *summand;
  double momentum, epsilon;
};

struct Backward {
  Shape shape;
  const bf16 *grad, *x;
  const float *weight, *mean, *inverse_deviation;
  bf16* x_grad;  // or null
  float *weight_grad, *bias_grad;
};

}  // namespace

extern "C" void statistics(const void* problem) {
  const Statistics& p = *static_cast<const Statistics*>(problem);
  const int64_t rows = p.shape.rows, channels = p.shape.channels;
  const bf16* const x = p.x;
  const auto sums = channel_sums(p.shape, [=](int64_t start, int64_t end, float* floats, double* own) {
    float *const near = floats, *const sum = near + channels, *const squares = sum + channels;
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) near[c] = origin(x[start * channels + c]);
    for (int64_t row = start; row < end; ++row)
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) {
        const float distance = widened(x[row * channels + c]) - near[c];
        sum[c] += distance, squares[c] += distance * distance;
      }
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {  // from these rows' origin to the first row's
      const double shift = static_cast<double>(near[c]) - origin(x[c]), moved = sum[c] + (end - start) * shift;
      own[c] += moved, own[channels + c] += squares[c] + shift * (sum[c] + moved);
    }
  });
  for (int64_t c = 0; c < channels; ++c) {
    const double offset = sums[c] / rows, mean = origin(x[c]) + offset;
    const double squares = std::max(sums[channels + c] - offset * sums[c], 0.0);  // in this order, it keeps a NaN
    p.mean[c] = mean, p.inverse_deviation[c] = 1 / std::sqrt(squares / rows + p.epsilon);
    p.factor[c] = p.inverse_deviation[c] * p.weight[c], p.summand[c] = p.bias[c] - p.mean[c] * p.factor[c];
    if (!p.running_mean) continue;
    p.running_mean[c] = p.momentum * mean + (1 - p.momentum) * p.running_mean[c];
    p.running_variance[c] = p.momentum * squares / (rows - 1) + (1 - p.momentum) * p.running_variance[c];
  }
}

extern "C" void backward(const void* problem) {
  const Backward& p = *static_cast<const Backward*>(problem);
  const int64_t rows = p.shape.rows, channels = p.shape.channels;
  const bf16 *const grad = p.grad, *const x = p.x;
  const float* const mean = p.mean;
  const auto sums = channel_sums(p.shape, [=](int64_t start, int64_t end, float* floats, double* own) {
    for (int64_t row = start; row < end; ++row)
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) {
        const float g = widened(grad[row * channels + c]);
        floats[c] += g, floats[channels + c] += g * (widened(x[row * channels + c]) - mean[c]);
      }
#pragma omp simd
    for (int64_t i = 0; i < 2 * channels; ++i) own[i] += floats[i];
  });
  std::vector<float> terms(3 * channels);
  float *const mean_grad = terms.data(), *const slope = mean_grad + channels, *const factor = slope + channels;
  for (int64_t c = 0; c < channels; ++c) {
    const double scale = p.inverse_deviation[c];
    p.bias_grad[c] = sums[c], p.weight_grad[c] = sums[channels + c] * scale;
    mean_grad[c] = sums[c] / rows, slope[c] = sums[channels + c] * scale * scale / rows, factor[c] = scale * p.weight[c];
  }
  bf16* const out = p.x_grad;
  if (!out) return;
#pragma omp parallel for num_threads(p.shape.threads) firstprivate(grad, x, mean, mean_grad, slope, factor, out, channels)
  for (int64_t row = 0; row < rows; ++row)
#pragma omp simd
    for (int64_t c = 0; c < channels; ++c) {
      const int64_t i = row * channels + c;
      out[i] = narrowed((widened(grad[i]) - mean_grad[c] - (widened(x[i]) - mean[c]) * slope[c]) * factor[c]);
    }
}
