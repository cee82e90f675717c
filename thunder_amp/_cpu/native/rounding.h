// For generated kernels. Torch rounds a vector to bfloat16 in some ten instructions, and this CPU may have one for it.
// That one flushes subnormal numbers to zero, so those still take torch's way.
#if defined(__AVX512BF16__) && defined(CPU_CAPABILITY_AVX512)
#define HAS_ROUNDING_INSTRUCTION
inline __mmask16 subnormal(__m512 x) { return _mm512_fpclass_ps_mask(x, 0x20); }
#endif

template <class From>
inline at::vec::Vectorized<at::BFloat16> round_one_vector(const From& x) {
#ifdef HAS_ROUNDING_INSTRUCTION
  if constexpr (std::is_same_v<From, at::vec::Vectorized<float>>)
    if (C10_LIKELY(!subnormal(x))) return _mm512_zextsi256_si512((__m256i)_mm512_cvtneps_pbh(x));
#endif
  return at::vec::convert<at::BFloat16>(x);
}

inline at::vec::Vectorized<at::BFloat16> round_two_vectors(const at::vec::VectorizedN<float, 2>& x) {
#ifdef HAS_ROUNDING_INSTRUCTION
  if (C10_LIKELY(_kortestz_mask16_u8(subnormal(x[0]), subnormal(x[1]))))
    return (__m512i)_mm512_cvtne2ps_pbh(x[1], x[0]);
#endif
  return at::vec::convert<at::BFloat16, 1, float, 2>(x);
}
