// Copies a convolution's contiguous filters so that the channels of each tap lie side by side.
#include "products.h"

namespace {

struct Copy {
  int64_t outputs, inputs, taps, threads;
  const bf16* from;
  bf16* to;
  int64_t to_output, to_tap;  // strides
};

// Of up to 32 channels and 16 taps.
void copy_block(const Copy& p, const bf16* from, int64_t inputs, int64_t taps, bf16* to) {
  alignas(64) Word pairs[kLanes * kLanes], rows[kLanes * kLanes];
  pair_rows(from, p.taps, inputs, taps, pairs, kLanes);
  transpose(pairs, kLanes, (inputs + 1) / 2, taps, rows, kLanes);
  for (int64_t tap = 0; tap < taps; ++tap)
    _mm512_mask_storeu_epi16(to + tap * p.to_tap, first_of_32(inputs), _mm512_load_si512(rows + tap * kLanes));
}

}  // namespace

extern "C" void copy(const void* problem) {
  const Copy& p = *static_cast<const Copy*>(problem);
#pragma omp parallel for num_threads(p.threads)
  for (int64_t output = 0; output < p.outputs; ++output)
    for (int64_t input = 0; input < p.inputs; input += 2 * kLanes)
      for (int64_t tap = 0; tap < p.taps; tap += kLanes)
        copy_block(p, p.from + (output * p.inputs + input) * p.taps + tap, std::min(2 * kLanes, p.inputs - input),
                   std::min(kLanes, p.taps - tap), p.to + output * p.to_output + tap * p.to_tap + input);
}
