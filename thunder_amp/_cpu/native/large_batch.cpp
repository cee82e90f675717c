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
constexpr int64_t kLeastShare = 512;  // of the depth, for a thread
constexpr int64_t kLeastRun = 32;  // channels of an image whose windows are read where they lie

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
  // Whether tiles can take it for their left factor without a copy.
  bool lies_by_rows() const {
    return windows.channels ? windows.channels >= kLeastRun && windows.channels % 2 == 0 : column == 1;
  }
};

// What follows a convolution. Each step is rounded, as if it were a kernel of its own.
struct Finish {
  const float *weight, *bias, *mean, *variance;  // of a batch norm; null if nothing follows
  const bf16* residual;                          // laid out as the result, or null
  double epsilon;
  float least, most;
};

struct Problem {
  int64_t rows, inner, columns, threads;
  Matrix a, b;
  const bf16* bias;     // or null
  void* out;            // contiguous
  int64_t is_out_wide;  // the result is rounded all the same, but stored as float32
  Finish finish;
};

// What one thread multiplies with one block of the right factor.
struct Block {
  Range rows, depth, columns;
  int64_t first_panel;  // among those whose partial sums are kept
  bool resumes, finishes;
};

// The sizes of a problem's blocks, and of a thread's scratch memory in words.
struct Plan {
  // A small result of a long sum, as a weight's gradient often is. Each thread takes a part of the sum, and so reads
  // only the part of the batch that it has made itself.
  bool shares_depth;
  int64_t depth, panels, height, right, left, wide, partial, norm;

  Plan(const Problem& p, int64_t threads) {
    const int64_t all_panels = parts(p.columns, kPanel);
    height = std::min(parts(p.rows, kTileRows) * kTileRows, kBand);
    shares_depth = threads > 1 && p.inner >= threads * kLeastShare && p.rows <= kBand && !p.a.lies_by_rows() &&
                   all_panels * height <= kSummedPanels * kBand && !p.finish.mean;
    const int64_t inner = shares_depth ? parts(p.inner, threads) : p.inner;
    // A left factor that does not lie by rows is copied again for each block, so those blocks are shallow and wide.
    const int64_t most = !p.a.lies_by_rows() ? kDepth / 2 : inner > kWholeDepth ? kDepth : kWholeDepth;
    depth = 2 * parts(inner, 2 * parts(inner, most));
    panels = std::clamp<int64_t>(kBlockBytes / (sizeof(Factor) * depth * kPanel), 1, all_panels);
    right = panels * depth / kStep * kPanel;
    left = !p.a.lies_by_rows() ? kStrip * (padded(depth / 2) + kLanes) : 0;
    wide = kWidens ? kTileRows * (padded(depth) + kLanes) : 0;
    const int64_t summed = shares_depth ? all_panels : depth < inner ? std::min(kSummedPanels, all_panels) : 0;
    partial = summed * height * kPanel;
    norm = p.finish.mean ? 2 * panels * kPanel : 0;
  }

  int64_t words() const { return right + left + wide + partial + norm; }
  float* partial_in(Word* scratch) const { return reinterpret_cast<float*>(scratch + right + left + wide); }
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
      bf16* const into = to + row * to_row + done;
      int64_t at = 0;
      for (; start >= 0 && at + 2 * kLanes <= end; at += 2 * kLanes)
        _mm512_storeu_si512(into + at, _mm512_loadu_si512(from + at));
      for (; at < count; at += 2 * kLanes) {
        const __m512i part = _mm512_maskz_loadu_epi16(first_of_32(end - at) & ~first_of_32(-start - at), from + at);
        _mm512_mask_storeu_epi16(into + at, first_of_32(count - at), part);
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

// Copies a strip of the left factor, so that it lies by rows.
Matrix by_rows(const Matrix& a, Range rows, Range depth, Word* to) {
  const int64_t row_words = padded(parts(depth.count, 2)) + kLanes;
  const Matrix copy{reinterpret_cast<const bf16*>(to), 2 * row_words, 1};
  if (a.windows.channels) {
    unfold(a, rows, depth, reinterpret_cast<bf16*>(to), copy.row);
    return copy;
  }
  for (int64_t at = 0; at < depth.count; at += kTurn) {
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

// A stretch of a tile's depth in which the numbers of each row lie side by side. A short tile repeats its last row.
struct Run {
  const bf16* rows[kTileRows];
  int64_t depth;
};

// One run for a plain matrix, and one for each tap of a filter. Returns how many.
int64_t find_runs(const Matrix& a, Range rows, Range depth, Run* runs) {
  const auto [channels, y, x] = a.windows;
  if (!channels) {
    for (int64_t row = 0; row < kTileRows; ++row)
      runs->rows[row] = a.at(rows.start + std::min(row, rows.count - 1), depth.start);
    runs->depth = depth.count;
    return 1;
  }
  static const bf16 padding[kWholeDepth] = {};
  int64_t first_line[kTileRows], top[kTileRows], left[kTileRows];
  int64_t image = rows.start / x.positions / y.positions;
  int64_t i = rows.start / x.positions % y.positions, j = rows.start % x.positions;
  for (int64_t row = 0; row < kTileRows; ++row) {
    first_line[row] = image * y.size, top[row] = i * y.stride - y.padding, left[row] = j * x.stride - x.padding;
    if (row + 1 < rows.count && ++j == x.positions) j = 0, ++i;
    if (i == y.positions) i = 0, ++image;
  }
  int64_t count = 0, channel = depth.start % channels;
  int64_t down = depth.start / channels / x.taps, right = depth.start / channels % x.taps;
  for (int64_t done = 0; done < depth.count; done += runs[count++].depth, channel = 0) {
    runs[count].depth = std::min(channels - channel, depth.count - done);
    for (int64_t row = 0; row < kTileRows; ++row) {
      const int64_t line = top[row] + down * y.dilation, pixel = left[row] + right * x.dilation;
      const bool is_inside = 0 <= line && line < y.size && 0 <= pixel && pixel < x.size;
      runs[count].rows[row] =
          is_inside ? a.data + ((first_line[row] + line) * x.size + pixel) * channels + channel : padding;
    }
    if (++right == x.taps) right = 0, ++down;
  }
  return count;
}

// Copies the runs into one of float32.
Run widened_run(const Run* runs, int64_t count, int64_t depth, Word* to) {
  Run wide{{}, depth};
  for (int64_t row = 0; row < kTileRows; ++row) {
    Word* next = to + row * (padded(depth) + kLanes);
    wide.rows[row] = reinterpret_cast<const bf16*>(next);
    for (const Run* run = runs; run < runs + count; next += run->depth, ++run)
      for (int64_t i = 0; i < run->depth; i += kLanes)
        _mm512_storeu_ps(next + i, widened(run->rows[row] + i, first(run->depth - i)));
  }
  return wide;
}

struct Tile {
  const Run *runs, *runs_end;
  int64_t row, rows, column, width;
  const Word* panel;
  float* partial;  // the sums of the earlier parts of a deep product, in rows of kPanel
  const float* norm;
  bool resumes, finishes;
};

void fetch(const void* start, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(static_cast<const char*>(start) + at);
  __builtin_prefetch(static_cast<const char*>(start) + bytes - 1);
}

template <int Vectors>
void multiply_tile(const Problem& p, const Tile& t) {
  const int64_t corner = t.row * p.columns + t.column, out_row = p.columns;
  const int64_t item = p.is_out_wide ? sizeof(float) : sizeof(bf16);
  char* const out = static_cast<char*>(p.out) + corner * item;
  const bf16* const residual = p.finish.residual ? p.finish.residual + corner : nullptr;
  __m512 sums[kTileRows][Vectors];
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v)
      sums[row][v] = t.resumes ? _mm512_load_ps(t.partial + row * kPanel + v * kLanes) : _mm512_setzero_ps();
    // For the tile below this one.
    const int64_t below = row + kTileRows;
    if (t.resumes) fetch(t.partial + below * kPanel, Vectors * sizeof(__m512));
    if (t.finishes) fetch(out + below * out_row * item, t.width * item);
    if (t.finishes && residual) fetch(residual + below * out_row, t.width * sizeof(bf16));
  }
  const Word* panel = t.panel;
  for (const Run* next = t.runs; next < t.runs_end; ++next) {
    const Run run = *next;
    const auto step = [&](uint64_t k, auto word_at) __attribute__((always_inline)) {
      __m512i b[Vectors];
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) b[v] = _mm512_load_si512(panel + k * (kPanel / kStep) + v * kLanes);
#pragma GCC unroll 6
      for (int row = 0; row < kTileRows; ++row) {
        const __m512i word = _mm512_set1_epi32(word_at(run.rows[row] + k * (sizeof(Factor) / sizeof(bf16))));
#pragma GCC unroll 4
        for (int v = 0; v < Vectors; ++v)
          sums[row][v] = kWidens ? _mm512_fmadd_ps((__m512)word, (__m512)b[v], sums[row][v])
                                 : add_pairs(sums[row][v], word, b[v]);
      }
    };
    const uint64_t even = run.depth & ~1;
#pragma GCC unroll 2
    for (uint64_t k = 0; k < even; k += 2) {
      if (kWidens) step(k + 1, pair_at);  // the instruction's order, so that the sums mostly have eager's very bits
      step(k, pair_at);
    }
    if (run.depth % 2) step(even, [](const bf16* last) { return kWidens ? pair_at(last) : Word{*last}; });
    panel += run.depth * (kPanel / kStep);
  }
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
  if (p.finish.mean)  // in this order of operands, a NaN stays
    each_sum([least = _mm512_set1_ps(p.finish.least), most = _mm512_set1_ps(p.finish.most)](__m512& x, int, int) {
      x = _mm512_min_ps(most, _mm512_max_ps(least, x));
    });
  if (p.is_out_wide)
    return each_sum([&](__m512 x, int row, int at) {
      _mm512_mask_storeu_ps(reinterpret_cast<float*>(out) + row * out_row + at, lanes(row, at), rounded(x));
    });
  each_sum([&](__m512 x, int row, int at) {
    store_rounded(reinterpret_cast<bf16*>(out) + row * out_row + at, x, lanes(row, at));
  });
}

using MultiplyTile = void(const Problem&, const Tile&);
constexpr MultiplyTile* kMultiplyTile[] = {multiply_tile<1>, multiply_tile<2>, multiply_tile<3>, multiply_tile<4>};

void multiply_block(const Problem& p, const Plan& plan, const Block& block, const Block* following, Word* scratch) {
  const auto [rows, depth, columns, first_panel, resumes, finishes] = block;
  const int64_t panels = parts(columns.count, kPanel), panel_words = plan.right / plan.panels;
  Word* const wide = scratch + plan.right + plan.left;
  float* const partial = plan.partial_in(scratch);
  float* const norm = partial + plan.partial;
  lay_out(p.b, depth, columns, panel_words, scratch);
  if (plan.norm) lay_out_norm(p.finish, columns, norm);
  Fetcher next;
  if (following && !p.b.windows.channels)
    next = Fetcher(p.b, following->depth, following->columns, panels * parts(rows.count, kTileRows));
  for (int64_t strip = 0; strip < rows.count; strip += kStrip) {
    const Range these{rows.start + strip, std::min(kStrip, rows.count - strip)};
    const Matrix a = plan.left ? by_rows(p.a, these, depth, scratch + plan.right) : p.a;
    const int64_t top = plan.left ? 0 : these.start;
    const Range within{plan.left ? 0 : depth.start, depth.count};
    Fetcher left;
    if (const int64_t rest = rows.count - strip - kStrip; rest > 0 && !p.a.windows.channels)
      left = Fetcher(p.a, {these.start + kStrip, std::min(kStrip, rest)}, depth, panels * kStrip / kTileRows);
    for (int64_t row = 0; row < these.count; row += kTileRows) {
      const int64_t height = std::min(kTileRows, these.count - row);
      Run runs[kWholeDepth / kLeastRun + 1];
      int64_t count = find_runs(a, {top + row, height}, within, runs);
      if (kWidens) runs[0] = widened_run(runs, count, depth.count, wide), count = 1;
      for (int64_t panel = 0; panel < panels; ++panel) {
        const int64_t column = columns.start + panel * kPanel, width = std::min(kPanel, p.columns - column);
        const Tile tile{runs, runs + count, these.start + row, height, column, width, scratch + panel * panel_words,
                        partial + ((first_panel + panel) * plan.height + strip + row) * kPanel,
                        norm + 2 * panel * kPanel, resumes, finishes};
        next.advance();
        left.advance();
        kMultiplyTile[parts(width, kLanes) - 1](p, tile);
      }
    }
  }
}

// So many panels of a band, in blocks that fit the cache.
void add_blocks(const Problem& p, const Plan& plan, Range rows, Range depth, Range panels, std::vector<Block>& to) {
  for (int64_t k = 0; k < depth.count && rows.count > 0; k += plan.depth)
    for (int64_t panel = 0; panel < panels.count; panel += plan.panels) {
      const int64_t start = (panels.start + panel) * kPanel, count = std::min(plan.depth, depth.count - k);
      const Range columns{start, std::min(std::min(plan.panels, panels.count - panel) * kPanel, p.columns - start)};
      to.push_back({rows, {depth.start + k, count}, columns, panel, k > 0, count == p.inner - k});
    }
}

// The result is cut into bands of rows and those into panels. Each thread gets an equal run of them.
std::vector<Block> share_of(const Problem& p, const Plan& plan, int64_t thread, int64_t threads) {
  const int64_t panels = parts(p.columns, kPanel), tiles = parts(p.rows, kTileRows);
  std::vector<Block> blocks;
  if (plan.shares_depth) {
    const int64_t start = p.inner * thread / threads, end = p.inner * (thread + 1) / threads;
    add_blocks(p, plan, {0, p.rows}, {start, end - start}, {0, panels}, blocks);
    return blocks;
  }
  int64_t bands = parts(p.rows, kBand);
  // Threads that share a band would each copy it.
  if (plan.left && panels < threads * plan.panels && p.rows > p.columns) bands = parts(bands, threads) * threads;
  while (bands * panels % threads && bands * panels < 16 * threads && p.rows > bands * kStrip / 2) ++bands;
  for (int64_t unit = bands * panels * thread / threads, end = bands * panels * (thread + 1) / threads; unit < end;) {
    const int64_t band = unit / panels, top = tiles * band / bands * kTileRows;
    const Range rows{top, std::min(tiles * (band + 1) / bands * kTileRows, p.rows) - top};
    const int64_t count = std::min({end - unit, panels - unit % panels, plan.partial ? kSummedPanels : plan.panels});
    add_blocks(p, plan, rows, {0, p.inner}, {unit % panels, count}, blocks);
    unit += count;
  }
  return blocks;
}

// Every thread has partial sums for the whole result. They are added in the threads' order, into the first one's.
void gather_sums(const Problem& p, const Plan& plan, float* const* partials, int64_t threads) {
  const int64_t panels = parts(p.columns, kPanel), tiles = parts(p.rows, kTileRows);
#pragma omp for nowait
  for (int64_t unit = 0; unit < tiles * panels; ++unit) {
    const int64_t row = unit % tiles * kTileRows, panel = unit / tiles, corner = (panel * plan.height + row) * kPanel;
    float* const total = partials[0] + corner;
    for (int64_t thread = 1; thread < threads; ++thread)
      for (int64_t i = 0; i < kTileRows * kPanel; i += kLanes)
        _mm512_store_ps(total + i, _mm512_load_ps(total + i) + _mm512_load_ps(partials[thread] + corner + i));
    const int64_t column = panel * kPanel, width = std::min(kPanel, p.columns - column);
    const Tile tile{nullptr, nullptr, row, std::min(kTileRows, p.rows - row), column, width, nullptr, total, nullptr,
                    true, true};
    kMultiplyTile[parts(width, kLanes) - 1](p, tile);
  }
}

}  // namespace

// out = finish(a b + bias). The addresses come apart from the rest, which is the same from step to step.
extern "C" void product(const void* problem, void* const* addresses) {
  Problem p = *static_cast<const Problem*>(problem);
  Finish& f = p.finish;
  const auto take = [&](auto*&... fields) { ((fields = static_cast<decltype(+fields)>(*addresses++)), ...); };
  take(p.out, p.a.data, p.b.data, p.bias, f.weight, f.bias, f.mean, f.variance, f.residual);
  std::vector<float*> partials(p.threads);
#pragma omp parallel num_threads(p.threads)
  {
    const int64_t thread = omp_get_thread_num(), threads = omp_get_num_threads();
    const Plan plan(p, threads);
    const std::vector<Block> blocks = share_of(p, plan, thread, threads);
    Word* const scratch = thread_memory(plan.words());
    for (size_t i = 0; i < blocks.size(); ++i)
      multiply_block(p, plan, blocks[i], i + 1 < blocks.size() ? &blocks[i + 1] : nullptr, scratch);
    if (plan.shares_depth) {
      partials[thread] = plan.partial_in(scratch);
#pragma omp barrier
      gather_sums(p, plan, partials.data(), threads);
    }
  }
}
