// Attention in bfloat16 with AVX-512. It rounds where torch's CPU flash attention does: scores and sums are
// float32, and the weights and the scores' gradients are rounded before they are multiplied.
#include "products.h"

namespace {

constexpr int64_t kQueries = 64, kKeys = 512;
constexpr int64_t kRow = kKeys + kLanes;  // of a block of scores; the gap keeps rows in different cache sets

// A tensor of batch x head x position x features, whose features lie side by side.
struct Operand {
  char* data;
  int64_t batch, head, position;  // strides, in elements
  template <class T>
  T* at(int64_t b, int64_t h, int64_t p) const {
    return reinterpret_cast<T*>(data) + b * batch + h * head + p * position;
  }
};

struct Problem {
  int64_t batches, heads, key_heads, queries, keys, features, is_causal, mask_is_float, threads;
  Operand q, k, v, mask, out, log_sum, out_grad, q_grad, k_grad, v_grad;
};

void store_scaled(bf16* to, const float* from, int64_t count, float factor) {
  for (int64_t i = 0; i < count; i += kLanes) store_rounded(to + i, _mm512_loadu_ps(from + i) * factor);
}

// Accurate to about one part in a million. NaN stays NaN.
__m512 exponential(__m512 x) {
  const __m512 whole = _mm512_roundscale_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  const __m512 rest = _mm512_fmadd_ps(whole, _mm512_set1_ps(-0.693147181f), x);
  __m512 series = _mm512_set1_ps(1.0f / 720);
  for (float coefficient : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = _mm512_fmadd_ps(series, rest, _mm512_set1_ps(coefficient));
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, _mm512_set1_ps(-87.0f), _CMP_NLT_UQ), series, whole);
}

// One thread's scratch memory, handed out in pieces. Without memory it only counts.
struct Scratch {
  char* memory;
  int64_t used = 0;
  template <class T>
  T* take(int64_t count) {
    T* piece = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(memory) + used);
    used += padded(count) * sizeof(Word);
    return piece;
  }
};

// What the forward and the backward share: the scores of a block of one head's queries with a block of its keys.
struct Scores {
  const Problem& p;
  const float scale;
  const int64_t steps = p.features / 2, key_step = padded(p.keys) + kLanes;
  Word* keys;
  float* block;

  Scores(const Problem& problem, float scale, Scratch& scratch)
      : p(problem),
        scale(scale),
        keys(scratch.take<Word>(steps * key_step)),
        block(scratch.take<float>(kQueries * kRow)) {}

  void load_keys(int64_t b, int64_t key_head) {
    transpose(p.k.at<bf16>(b, key_head, 0), p.k.position, p.keys, steps, keys, key_step);
  }

  int64_t keys_seen(int64_t query_end) const { return p.is_causal ? std::min(p.keys, query_end) : p.keys; }

  void compute(int64_t b, int64_t h, int64_t query, int64_t rows, int64_t key, int64_t count) {
    const Left<bf16> queries{p.q.at<bf16>(b, h, query), p.q.position, 2};
    multiply(queries, keys + key, key_step, rows, padded(count), steps, block, kRow, false);
  }

  // Scales and masks one row, and gives its highest score. The padding becomes -inf.
  float finish(float* row, int64_t b, int64_t h, int64_t query, int64_t key, int64_t count) const {
    const int64_t seen = std::min(count, keys_seen(query + 1) - key);
    __m512 highest = _mm512_set1_ps(-INFINITY);
    for (int64_t i = 0; i < count; i += kLanes) {
      const __mmask16 lanes = first(seen - i);
      __m512 x = _mm512_loadu_ps(row + i) * scale;
      if (p.mask.data)
        x += p.mask_is_float ? _mm512_maskz_loadu_ps(lanes, p.mask.at<float>(b, h, query) + key + i)
                             : widened(p.mask.at<bf16>(b, h, query) + key + i, lanes);
      x = _mm512_mask_mov_ps(_mm512_set1_ps(-INFINITY), lanes, x);
      _mm512_storeu_ps(row + i, x);
      highest = _mm512_max_ps(x, highest);
    }
    return _mm512_reduce_max_ps(highest);
  }
};

struct Forward : Scores {
  Word* values;
  bf16* weights;
  float* totals;

  Forward(const Problem& problem, float scale, Scratch& scratch)
      : Scores(problem, scale, scratch),
        values(scratch.take<Word>(padded(p.keys) * steps)),
        weights(scratch.take<bf16>(kQueries * kRow / 2)),
        totals(scratch.take<float>(kQueries * p.features)) {}

  void run(int64_t b, int64_t key_head) {
    load_keys(b, key_head);
    pair_rows(p.v.at<bf16>(b, key_head, 0), p.v.position, p.keys, p.features, values, p.features);
    const int64_t group = p.heads / p.key_heads;
    for (int64_t h = key_head * group; h < (key_head + 1) * group; ++h)
      for (int64_t query = 0; query < p.queries; query += kQueries)
        attend(b, h, query, std::min(kQueries, p.queries - query));
  }

  void attend(int64_t b, int64_t h, int64_t query, int64_t rows) {
    float highest[kQueries], shift[kQueries], sums[kQueries];
    std::fill_n(highest, rows, -INFINITY);
    for (int64_t key = 0, end = keys_seen(query + rows); key < end; key += kKeys) {
      const int64_t count = std::min(kKeys, end - key);
      compute(b, h, query, rows, key, count);
      float before[kQueries];
      for (int64_t row = 0; row < rows; ++row) {
        before[row] = highest[row];
        highest[row] = std::max(highest[row], finish(block + row * kRow, b, h, query + row, key, count));
        shift[row] = highest[row] == -INFINITY ? 0 : highest[row];
      }
      for (int64_t row = 0; row < rows; ++row) {
        __m512 sum = _mm512_setzero_ps();
        for (int64_t i = row * kRow; i < row * kRow + count; i += kLanes) {
          const __m512 weight = exponential(_mm512_loadu_ps(block + i) - shift[row]);
          sum += weight;
          store_rounded(weights + i, weight);
        }
        if (key) {  // what the earlier blocks gave was relative to a lower maximum
          const float decay = std::exp(before[row] - shift[row]);
          sums[row] *= decay;
          for (int64_t i = 0; i < p.features; ++i) totals[row * p.features + i] *= decay;
        }
        sums[row] = (key ? sums[row] : 0) + _mm512_reduce_add_ps(sum);
      }
      multiply<bf16>({weights, kRow, 2}, values + key * steps, p.features, rows, p.features, (count + 1) / 2, totals,
                     p.features, key > 0);
    }
    for (int64_t row = 0; row < rows; ++row) {
      const float sum = sums[row] == 0 ? 1 : sums[row];  // a row that is masked altogether gives zeros
      store_scaled(p.out.at<bf16>(b, h, query + row), totals + row * p.features, p.features, 1 / sum);
      if (p.log_sum.data) *p.log_sum.at<float>(b, h, query + row) = shift[row] + std::log(sum);
    }
  }
};

struct Backward : Scores {
  Word *values, *key_rows, *query_rows, *grad_rows, *paired;
  bf16 *weights, *score_grads;
  float *weight_grads, *q_grad, *k_grad, *v_grad;

  Backward(const Problem& problem, float scale, Scratch& scratch)
      : Scores(problem, scale, scratch),
        values(scratch.take<Word>(steps * key_step)),
        key_rows(scratch.take<Word>(padded(p.keys) * steps)),
        query_rows(scratch.take<Word>(kQueries * steps)),
        grad_rows(scratch.take<Word>(kQueries * steps)),
        paired(scratch.take<Word>(kQueries * kRow / 2)),
        weights(scratch.take<bf16>(kQueries * kRow / 2)),
        score_grads(scratch.take<bf16>(kQueries * kRow / 2)),
        weight_grads(scratch.take<float>(kQueries * kRow)),
        q_grad(scratch.take<float>(kQueries * p.features)),
        k_grad(scratch.take<float>(padded(p.keys) * p.features)),
        v_grad(scratch.take<float>(padded(p.keys) * p.features)) {}

  void run(int64_t b, int64_t key_head) {
    load_keys(b, key_head);
    transpose(p.v.at<bf16>(b, key_head, 0), p.v.position, p.keys, steps, values, key_step);
    pair_rows(p.k.at<bf16>(b, key_head, 0), p.k.position, p.keys, p.features, key_rows, p.features);
    for (float* total : {k_grad, v_grad}) std::fill_n(total, padded(p.keys) * p.features, 0.0f);
    const int64_t group = p.heads / p.key_heads;
    for (int64_t h = key_head * group; h < (key_head + 1) * group; ++h)
      for (int64_t query = 0; query < p.queries; query += kQueries)
        differentiate(b, h, query, std::min(kQueries, p.queries - query));
    for (int64_t key = 0; key < p.keys; ++key) {
      store_scaled(p.k_grad.at<bf16>(b, key_head, key), k_grad + key * p.features, p.features, scale);
      store_scaled(p.v_grad.at<bf16>(b, key_head, key), v_grad + key * p.features, p.features, 1);
    }
  }

  // total += the transpose of `left`, times `right`.
  void add_for_keys(const bf16* left, const Word* right, int64_t rows, int64_t count, float* total) {
    pair_rows(left, kRow, rows, padded(count), paired, kRow);
    const Left<bf16> transposed{reinterpret_cast<const bf16*>(paired), 2, 2 * kRow};
    multiply(transposed, right, p.features, padded(count), p.features, (rows + 1) / 2, total, p.features, true);
  }

  void differentiate(int64_t b, int64_t h, int64_t query, int64_t rows) {
    const Left<bf16> out_grad{p.out_grad.at<bf16>(b, h, query), p.out_grad.position, 2};
    pair_rows(p.q.at<bf16>(b, h, query), p.q.position, rows, p.features, query_rows, p.features);
    pair_rows(out_grad.data, out_grad.row, rows, p.features, grad_rows, p.features);
    float expected[kQueries];  // each row's mean of its weights' gradients
    for (int64_t row = 0; row < rows; ++row) {
      __m512 sum = _mm512_setzero_ps();
      for (int64_t i = 0; i < p.features; i += kLanes)
        sum += widened(out_grad.data + row * out_grad.row + i) * widened(p.out.at<bf16>(b, h, query + row) + i);
      expected[row] = _mm512_reduce_add_ps(sum);
    }
    for (int64_t key = 0, end = keys_seen(query + rows); key < end; key += kKeys) {
      const int64_t count = std::min(kKeys, end - key);
      compute(b, h, query, rows, key, count);
      multiply(out_grad, values + key, key_step, rows, padded(count), steps, weight_grads, kRow, false);
      for (int64_t row = 0; row < rows; ++row) {
        finish(block + row * kRow, b, h, query + row, key, count);
        const float log_sum = *p.log_sum.at<float>(b, h, query + row);
        for (int64_t i = row * kRow; i < row * kRow + count; i += kLanes) {
          const __m512 weight = exponential(_mm512_loadu_ps(block + i) - log_sum);
          store_rounded(weights + i, weight);
          store_rounded(score_grads + i, weight * (_mm512_loadu_ps(weight_grads + i) - expected[row]));
        }
      }
      multiply<bf16>({score_grads, kRow, 2}, key_rows + key * steps, p.features, rows, p.features, (count + 1) / 2,
                     q_grad, p.features, key > 0);
      add_for_keys(weights, grad_rows, rows, count, v_grad + key * p.features);
      add_for_keys(score_grads, query_rows, rows, count, k_grad + key * p.features);
    }
    for (int64_t row = 0; row < rows; ++row)
      store_scaled(p.q_grad.at<bf16>(b, h, query + row), q_grad + row * p.features, p.features, scale);
  }
};

// Without `memory`, gives the bytes of it that the call needs.
template <class Worker>
int64_t run(const Problem& p, float scale, char* memory) {
  Scratch counted{nullptr};
  Worker(p, scale, counted);
  if (memory) {
#pragma omp parallel num_threads(p.threads)
    {
      Scratch scratch{memory + omp_get_thread_num() * counted.used};
      Worker worker(p, scale, scratch);
#pragma omp for
      for (int64_t task = 0; task < p.batches * p.key_heads; ++task) worker.run(task / p.key_heads, task % p.key_heads);
    }
  }
  return counted.used * p.threads;
}

}  // namespace

extern "C" int64_t attention(const void* problem, float scale, char* memory) {
  const Problem& p = *static_cast<const Problem*>(problem);
  return p.out_grad.data ? run<Backward>(p, scale, memory) : run<Forward>(p, scale, memory);
}
