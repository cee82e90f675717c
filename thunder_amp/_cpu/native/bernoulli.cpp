// Torch's CPU dropout mask, bit for bit. Torch draws from its Mersenne Twister one word at a time. These loops do
// the same arithmetic on the whole state at once, which the compiler vectorizes.
#include <algorithm>
#include <cstdint>

namespace {

constexpr int kWords = 624, kShift = 397;

inline uint32_t twisted(uint32_t word, uint32_t next, uint32_t far) {
  return far ^ (((word & 0x80000000u) | (next & 0x7fffffffu)) >> 1) ^ (-(next & 1u) & 0x9908b0dfu);
}

void advance(uint32_t* state) {
#pragma omp simd safelen(64)
  for (int i = 0; i < kWords - kShift; ++i) state[i] = twisted(state[i], state[i + 1], state[i + kShift]);
#pragma omp simd safelen(64)
  for (int i = kWords - kShift; i < kWords - 1; ++i)
    state[i] = twisted(state[i], state[i + 1], state[i + kShift - kWords]);
  state[kWords - 1] = twisted(state[kWords - 1], state[0], state[kShift - 1]);
}

inline uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9d2c5680u;
  word ^= (word << 15) & 0xefc60000u;
  return word ^ (word >> 18);
}

// Two words make a number of 53 bits, the first giving the high ones.
inline bool is_below(uint32_t first, uint32_t second, uint32_t high, uint32_t low) {
  const uint32_t upper = tempered(first) & 0x1fffffu;
  return (upper < high) | ((upper == high) & (tempered(second) < low));
}

}  // namespace

// `saved` holds the state's words as torch serializes them, and `used` of them are spent. Returns how many are then.
extern "C" int64_t bernoulli(uint64_t* saved, int64_t used, uint64_t threshold, uint8_t* mask, int64_t count) {
  const uint32_t high = threshold >> 32, low = static_cast<uint32_t>(threshold);
  alignas(64) uint32_t state[kWords];
  std::copy(saved, saved + kWords, state);
  while (count > 0) {
    if (used == kWords) {
      advance(state);
      used = 0;
    }
    if (used == kWords - 1) {  // this pair straddles two states
      const uint32_t first = state[used];
      advance(state);
      *mask++ = is_below(first, state[0], high, low);
      used = 1;
      --count;
      continue;
    }
    const int pairs = std::min<int64_t>((kWords - used) / 2, count);
    const uint32_t* words = state + used;
#pragma omp simd
    for (int i = 0; i < pairs; ++i) mask[i] = is_below(words[2 * i], words[2 * i + 1], high, low);
    mask += pairs;
    used += 2 * pairs;
    count -= pairs;
  }
  std::copy(state, state + kWords, saved);
  return used;
}
