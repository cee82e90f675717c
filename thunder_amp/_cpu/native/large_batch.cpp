// A large bfloat16 product. Each thread lays out a block of the right factor in its own cache, and fetches the next
// block from memory while it multiplies this one. Either factor may lie by rows or by columns, or be the windows of
// an image, which makes the product a convolution.
#include "products.h"

namespace {

constexpr int64_t kTileRows = 6, kVectors = 4, kPanel = kVectors * kLanes;  // a tile's sums fill the registers
constexpr int64_t kStrip = 96;                                              // rows: whole tiles and whole vectors
constexpr int64_t kTurn = 2 * kLanes;                                       // steps in depth that are copied at a time
constexpr int64_t kBand = 11 * kStrip;
constexpr int64_t kBlockBytes = (kWidens ? 640 : 320) << 10;
// A deeper product is summed in parts.
constexpr int64_t kDepth = 1024, kWholeDepth = kWidens ? kDepth : 4096, kSummedPanels = 6;

// What the tiles multiply: float32 numbers, or else pairs of bfloat16. A step takes one word of each row.
using Factor = std::conditional_t<kWidens, float, bf16>;
constexpr int64_t kStep = sizeof(Word) / sizeof(Factor);

int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }

struct Range {
  int64_t start, count;
};

struct Axis {
  int64_t size, positions, taps, padding, stride, dilation;
};

// Channels-last images as a matrix, with a row for each position of a filter and a column for each tap and channel.
struct Windows {
  int64_t channels;  // 0 for a plain matrix
  Axis y, x;
};

struct Matrix {
  const bf16* data;
  int64_t row, column;  // strides, of which one is 1
  Windows windows;
  const bf16* at(int64_t i, int64_t j) const { return data + i * row + j * column; }
  bool lies_by_rows() const { return column == 1 && !windows.channels; }
};

// What follows a convolution. Each step is rounded, as if it were a kernel of its own.
struct Finish {
  const float *weight, *bias, *mean, *variance;  // of a batch norm; null if nothing follows
  double epsilon;
  const bf16* residual;  // laid out as the result, or null
  int64_t rectifies;
};

struct Problem {
  int64_t rows, inner, columns, threads;
  Matrix a, b;
  const bf16* bias;  // or null
  bf16* out;         // contiguous
  Finish finish;
};

// What one thread multiplies with one block of the right factor.
struct Block {
  Range rows, depth, columns;
  int64_t first_panel;  // among those whose partial sums are kept
};

// The sizes of a problem's blocks, and of a thread's scratch memory in words.
struct Plan {
  int64_t depth, panels, height, right, left, wide, partial, norm;

  explicit Plan(const Problem& p) {
    // A left factor that does not lie by rows is copied again for each block, so those blocks are shallow and wide.
    const int64_t most = !p.a.lies_by_rows() ? kDepth / 2 : p.inner > kWholeDepth ? kDepth : kWholeDepth;
    depth = 2 * parts(p.inner, 2 * parts(p.inner, most));
    panels = std::clamp<int64_t>(kBlockBytes / (sizeof(Factor) * depth * kPanel), 1, parts(p.columns, kPanel));
    height = std::min(parts(p.rows, kTileRows) * kTileRows, kBand);
    right = panels * depth / kStep * kPanel;
    left = !p.a.lies_by_rows() ? kStrip * (padded(depth / 2) + kLanes) : 0;
    wide = kWidens ? kTileRows * (padded(depth) + kLanes) : 0;
    partial = depth < p.inner ? std::min(kSummedPanels, parts(p.columns, kPanel)) * height * kPanel : 0;
    norm = p.finish.mean ? 2 * panels * kPanel : 0;
  }
};

// Asks for a part of a matrix from memory, in so many turns.
class Fetcher {
 public:
  Fetcher() = default;
  Fetcher(const Matrix& m, Range rows, Range columns, int64_t turns)
      : run(m.at(rows.start, columns.start)),
        runs(m.column == 1 ? rows.count : columns.count),
        length(m.column == 1 ? columns.count : rows.count),
        stride(m.column == 1 ? m.row : m.column),
        pace(std::min<int64_t>(parts(runs * (parts(length, kLine) + 1), turns), 128)) {}

  void advance() {
    for (int64_t i = 0; i < pace && runs; ++i) {
      _mm_prefetch(run + std::min(offset, length - 1), _MM_HINT_T1);
      if ((offset += kLine) >= length + kLine) run += stride, offset = 0, --runs;
    }
  }

 private:
  static constexpr int64_t kLine = 32;
  const bf16* run = nullptr;
  int64_t runs = 0, length = 0, stride = 0, pace = 0, offset = 0;
};

// Copies a part of an image's windows, with zeros for the padding.
void unfold(const Matrix& m, Range rows, Range columns, bf16* to, int64_t to_row) {
  const auto [channels, y, x] = m.windows;
  const int64_t first_line = rows.start / x.positions, line_length = x.size * channels;
  const int64_t run = x.dilation == 1 ? x.taps * channels : channels;  // columns that lie side by side in the image
  for (int64_t done = 0, count; done < columns.count; done += count) {
    const int64_t column = columns.start + done, tap = column / channels;
    const int64_t down = tap / x.taps * y.dilation - y.padding;
    const int64_t right = (tap % x.taps * x.dilation - x.padding) * channels + column % channels;
    count = std::min(run - column % run, columns.count - done);
    int64_t image = first_line / y.positions, i = first_line % y.positions, j = rows.start % x.positions;
    for (int64_t row = 0; row < rows.count; ++row) {
      const int64_t line = i * y.stride + down, start = j * x.stride * channels + right;
      const int64_t end = 0 <= line && line < y.size ? std::min(count, line_length - start) : 0;
      const bf16* from = m.data + (image * y.size + line) * line_length + start;
      for (int64_t at = 0; at < count; at += 2 * kLanes) {
        const __m512i part = _mm512_maskz_loadu_epi16(first_of_32(end - at) & ~first_of_32(-start - at), from + at);
        _mm512_mask_storeu_epi16(to + row * to_row + done + at, first_of_32(count - at), part);
      }
      if (++j == x.positions) j = 0, ++i;
      if (i == y.positions) i = 0, ++image;
    }
  }
}

// A panel of up to 64 columns, with a row of words for every pair of rows.
void lay_out_pairs(const Matrix& b, Range depth, Range columns, Word* to) {
  if (b.windows.channels) {
    for (int64_t at = 0; at < depth.count; at += kTurn, to += kTurn / 2 * kPanel) {
      const int64_t count = std::min(kTurn, depth.count - at);
      alignas(64) bf16 rows[kTurn * kPanel];
      unfold(b, {depth.start + at, count}, columns, rows, kPanel);
      pair_rows(rows, kPanel, count, columns.count, to, kPanel);
    }
    return;
  }
  const bf16* from = b.at(depth.start, columns.start);
  if (b.column == 1) return pair_rows(from, b.row, depth.count, columns.count, to, kPanel);
  transpose(from, b.column, columns.count, depth.count / 2, to, kPanel);
  for (int64_t i = 0; depth.count % 2 && i < kPanel; ++i)
    to[depth.count / 2 * kPanel + i] = i < columns.count ? from[i * b.column + depth.count - 1] : 0;
}

// The same, with a row of float32 for every row.
void lay_out_widened(const Matrix& b, Range depth, Range columns, Word* to) {
  for (int64_t at = 0; at < depth.count; at += kTurn) {
    const int64_t count = std::min(kTurn, depth.count - at);
    alignas(64) Word pairs[kTurn / 2 * kPanel];
    lay_out_pairs(b, {depth.start + at, count}, columns, pairs);
    for (int64_t row = 0; row < count; row += 2, to += 2 * kPanel)
      for (int64_t i = 0; i < columns.count; i += kLanes) {
        const __m512i both = _mm512_load_si512(pairs + row / 2 * kPanel + i);
        _mm512_store_ps(to + i, low_of(both));
        _mm512_store_ps(to + kPanel + i, high_of(both));
      }
  }
}

void lay_out(const Matrix& b, Range depth, Range columns, int64_t panel_words, Word* to) {
  constexpr auto lay_out_panel = kWidens ? lay_out_widened : lay_out_pairs;
  for (int64_t at = 0; at < columns.count; at += kPanel, to += panel_words)
    lay_out_panel(b, depth, {columns.start + at, std::min(kPanel, columns.count - at)}, to);
}

// A strip of the left factor that lies by rows. It is copied if it does not.
Matrix by_rows(const Matrix& a, Range rows, Range depth, Word* to) {
  if (a.lies_by_rows()) return {a.at(rows.start, depth.start), a.row, 1};
  const int64_t row_words = padded(parts(depth.count, 2)) + kLanes;
  const Matrix copy{reinterpret_cast<const bf16*>(to), 2 * row_words, 1};
  if (a.windows.channels) {
    unfold(a, rows, depth, reinterpret_cast<bf16*>(to), copy.row);
    return copy;
  }
  for (int64_t at = 0; at < depth.count; at += kTurn) {
    if (const int64_t rest = depth.count - at - kTurn; rest > 0)
      Fetcher(a, rows, {depth.start + at + kTurn, std::min(kTurn, rest)}, 1).advance();
    alignas(64) Word pairs[kLanes * kStrip];
    const int64_t count = std::min(kTurn, depth.count - at);
    pair_rows(a.at(rows.start, depth.start + at), a.column, count, rows.count, pairs, kStrip);
    transpose(pairs, kStrip, parts(count, 2), rows.count, to + at / 2, row_words);
  }
  return copy;
}

// As in torch's kernel, a batch norm gives each column one factor and one summand. They alternate by vectors.
void lay_out_norm(const Finish& f, Range columns, float* to) {
  for (int64_t at = 0; at < columns.count; at += kLanes, to += 2 * kLanes) {
    const __mmask16 lanes = first(columns.count - at);
    const auto load = [&](const float* x) { return _mm512_maskz_loadu_ps(lanes, x + columns.start + at); };
    const __m512 factor = 1.0f / _mm512_sqrt_ps(load(f.variance) + static_cast<float>(f.epsilon)) * load(f.weight);
    _mm512_store_ps(to, factor);
    _mm512_store_ps(to + kLanes, load(f.bias) - load(f.mean) * factor);
  }
}

// A tile's rows of the left factor, as the tile reads them.
Left<Factor> as_factors(const Matrix& a, Range rows, int64_t depth, Word* to) {
  if (!kWidens) return {reinterpret_cast<const Factor*>(a.at(rows.start, 0)), a.row, kStep};
  const int64_t row_words = padded(depth) + kLanes;
  for (int64_t i = 0; i < depth; i += kLanes)
    for (int64_t row = 0; row < rows.count; ++row)
      _mm512_store_ps(to + row * row_words + i, widened(a.at(rows.start + row, i), first(depth - i)));
  return {reinterpret_cast<const Factor*>(to), row_words, kStep};
}

struct Tile {
  Left<Factor> a;
  int64_t depth, row, rows, column, width;
  const Word* panel;
  float* partial;  // the sums of the earlier parts of a deep product, in rows of kPanel
  const float* norm;
  bool resumes, finishes;
};

template <int Vectors>
void multiply_tile(const Problem& p, const Tile& t) {
  const Factor* a[kTileRows];  // a short tile repeats its last row
  const int64_t corner = t.row * p.columns + t.column, out_row = p.columns;
  bf16* const out = p.out + corner;
  const bf16* const residual = p.finish.residual ? p.finish.residual + corner : nullptr;
  __m512 sums[kTileRows][Vectors];
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
    a[row] = t.a.from(std::min<int64_t>(row, t.rows - 1)).data;
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v)
      sums[row][v] = t.resumes ? _mm512_load_ps(t.partial + row * kPanel + v * kLanes) : _mm512_setzero_ps();
    for (const int64_t at : {int64_t{0}, t.width / 2, t.width - 1}) {
      if (t.finishes) __builtin_prefetch(out + row * out_row + at, 1);
      if (t.finishes && residual) __builtin_prefetch(residual + row * out_row + at);
    }
  }
  const Word* const panel = t.panel;
  const auto step = [&](uint64_t k, auto word_at) __attribute__((always_inline)) {
    __m512i b[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) b[v] = _mm512_load_si512(panel + k * (kPanel / kStep) + v * kLanes);
#pragma GCC unroll 6
    for (int row = 0; row < kTileRows; ++row) {
      const __m512i word = _mm512_set1_epi32(word_at(reinterpret_cast<const bf16*>(a[row] + k)));
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v)
        sums[row][v] = kWidens ? _mm512_fmadd_ps((__m512)word, (__m512)b[v], sums[row][v])
                               : add_pairs(sums[row][v], word, b[v]);
    }
  };
  const uint64_t even = t.depth & ~1;
#pragma GCC unroll 2
  for (uint64_t k = 0; k < even; k += 2) {
    if (kWidens) step(k + 1, pair_at);  // the instruction's order, so that the sums mostly have eager's very bits
    step(k, pair_at);
  }
  if (t.depth % 2) step(even, [](const bf16* last) { return kWidens ? pair_at(last) : Word{*last}; });
  const auto each_sum = [&](auto act) __attribute__((always_inline)) {
#pragma GCC unroll 24
    for (int i = 0; i < kTileRows * Vectors; ++i)
      act(sums[i / Vectors][i % Vectors], i / Vectors, i % Vectors * kLanes);
  };
  if (!t.finishes)
    return each_sum([to = t.partial](__m512 x, int row, int at) { _mm512_store_ps(to + row * kPanel + at, x); });
  const auto lanes = [rows = t.rows, last = first(t.width - (Vectors - 1) * kLanes)](int row, int at) -> __mmask16 {
    return row >= rows ? 0 : at == (Vectors - 1) * kLanes ? last : 0xffff;
  };
  if (p.bias) each_sum([&](__m512& x, int, int at) { x += widened(p.bias + t.column + at, lanes(0, at)); });
  if (p.finish.mean)
    each_sum([&](__m512& x, int, int at) {
      x = _mm512_fmadd_ps(rounded(x), _mm512_load_ps(t.norm + 2 * at), _mm512_load_ps(t.norm + 2 * at + kLanes));
    });
  if (residual)
    each_sum([&](__m512& x, int row, int at) {
      x = rounded(x) + widened(residual + row * out_row + at, lanes(row, at));
    });
  if (p.finish.rectifies)  // in this order, the maximum keeps a NaN
    each_sum([](__m512& x, int, int) { x = _mm512_max_ps(_mm512_setzero_ps(), x); });
  each_sum([&](__m512 x, int row, int at) { store_rounded(out + row * out_row + at, x, lanes(row, at)); });
}

using MultiplyTile = void(const Problem&, const Tile&);
constexpr MultiplyTile* kMultiplyTile[] = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>, multiply_tile<4>};

void multiply_block(const Problem& p, const Plan& plan, const Block& block, const Block* following, Word* scratch) {
  const auto [rows, depth, columns, first_panel] = block;
  const int64_t panels = parts(columns.count, kPanel), panel_words = plan.right / plan.panels;
  Word* const wide = scratch + plan.right + plan.left;
  float* const partial = reinterpret_cast<float*>(wide + plan.wide);
  float* const norm = partial + plan.partial;
  lay_out(p.b, depth, columns, panel_words, scratch);
  if (plan.norm) lay_out_norm(p.finish, columns, norm);
  Fetcher next;
  if (following && !p.b.windows.channels)
    next = Fetcher(p.b, following->depth, following->columns, panels * parts(rows.count, kTileRows));
  for (int64_t strip = 0; strip < rows.count; strip += kStrip) {
    const Range these{rows.start + strip, std::min(kStrip, rows.count - strip)};
    const Matrix a = by_rows(p.a, these, depth, scratch + plan.right);
    for (int64_t row = 0; row < these.count; row += kTileRows) {
      const int64_t height = std::min(kTileRows, these.count - row);
      const Left<Factor> factors = as_factors(a, {row, height}, depth.count, wide);
      for (int64_t panel = 0; panel < panels; ++panel) {
        const int64_t column = columns.start + panel * kPanel, width = std::min(kPanel, p.columns - column);
        const Tile tile{factors, depth.count, these.start + row, height, column, width, scratch + panel * panel_words,
                        partial + ((first_panel + panel) * plan.height + strip + row) * kPanel,
                        norm + 2 * panel * kPanel, depth.start > 0, depth.start + depth.count == p.inner};
        next.advance();
        kMultiplyTile[parts(width, kLanes) - 1](p, tile);
      }
    }
  }
}

// The result is cut into bands of rows and those into panels. Each thread gets an equal run of them.
std::vector<Block> share_of(const Problem& p, const Plan& plan, int64_t thread, int64_t threads) {
  const int64_t panels = parts(p.columns, kPanel), tiles = parts(p.rows, kTileRows);
  int64_t bands = parts(p.rows, kBand);
  // Threads that share a band would each copy it.
  if (plan.left && panels < threads * plan.panels && p.rows > p.columns) bands = parts(bands, threads) * threads;
  while (bands * panels % threads && bands * panels < 16 * threads && p.rows > bands * kStrip / 2) ++bands;
  std::vector<Block> blocks;
  for (int64_t unit = bands * panels * thread / threads, end = bands * panels * (thread + 1) / threads; unit < end;) {
    const int64_t band = unit / panels, top = tiles * band / bands * kTileRows;
    const Range rows{top, std::min(tiles * (band + 1) / bands * kTileRows, p.rows) - top};
    const int64_t count = std::min({end - unit, panels - unit % panels, plan.partial ? kSummedPanels : plan.panels});
    for (int64_t k = 0; k < p.inner && rows.count > 0; k += plan.depth)
      for (int64_t panel = 0; panel < count; panel += plan.panels) {
        const int64_t start = (unit % panels + panel) * kPanel;
        const Range columns{start, std::min(std::min(plan.panels, count - panel) * kPanel, p.columns - start)};
        blocks.push_back({rows, {k, std::min(plan.depth, p.inner - k)}, columns, panel});
      }
    unit += count;
  }
  return blocks;
}

}  // namespace

// out = finish(a b + bias)
extern "C" void product(const void* problem) {
  const Problem& p = *static_cast<const Problem*>(problem);
  const Plan plan(p);
#pragma omp parallel num_threads(p.threads)
  {
    const std::vector<Block> blocks = share_of(p, plan, omp_get_thread_num(), omp_get_num_threads());
    Word* const scratch = thread_memory(plan.right + plan.left + plan.wide + plan.partial + plan.norm);
    for (size_t i = 0; i < blocks.size(); ++i)
      multiply_block(p, plan, blocks[i], i + 1 < blocks.size() ? &blocks[i + 1] : nullptr, scratch);
  }
}
