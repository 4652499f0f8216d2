// AVX2 without VNNI. Tiles of 16 rows by up to 4 tokens, bound by vpmaddubsw and the 16-bit additions after it.
#include "cpu/isa/ymm.hpp"
#include "cpu/simd/table.hpp"

namespace moeblas::impl::cpu::avx2 {
namespace {

struct Isa : Ymm<Isa> {
    static constexpr bool kUnsignedBytes = true;
    static constexpr bool kMasksBytes = true;
    static constexpr bool kAddsStart = true;
    static constexpr int code_limit(int largest) {
        return largest <= 15 ? 15 : largest <= 31 ? 31 : largest <= 63 ? 63 : largest <= 127 ? 127 : 255;
    }
    static constexpr int tile_tokens(CodeForm form) { return form.masked ? 2 : 4; }
    static constexpr int tile_vectors(CodeForm form, int tokens) { return tokens == 1 || form.masked ? 4 : 2; }

    // Fixes the order of a sum. The compiler would otherwise make a tree of it, and spill its branches.
    MOEBLAS_INLINE static void settle(__m256i& value) { asm("" : "+x"(value)); }

    // vpmaddubsw adds two products in 16 bits, and kRun of its results are added before they are widened. Activations
    // are at most 127 in magnitude, so the assertion rules out both saturation and overflow, for every decoder. Codes
    // of 8 bits would saturate, so there the activations' magnitudes are the unsigned operand: see TokenStep.
    template <class Operands, int kTokens, int kVectors>
    MOEBLAS_INLINE static void dot(const Operands& in, U (&dots)[kTokens][kVectors]) {
        constexpr CodeForm kForm = Operands::kForm;
        constexpr int kLargest = kForm.masked ? 128 : kForm.largest;
        constexpr int kFits = INT16_MAX / (2 * kLargest * 127);
        constexpr int kRun = kFits < Operands::kGroupQuads ? kFits : Operands::kGroupQuads;
        static_assert(kRun >= 1 && kRun * 2 * kLargest * 127 <= INT16_MAX && Operands::kGroupQuads % kRun == 0);

        __m256i sums[kTokens][kVectors];
        MOEBLAS_UNROLL for (int quad = 0; quad < Operands::kGroupQuads; ++quad) {
            __m256i codes[kVectors];
            MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) codes[v] = as<__m256i>(in.codes(quad, v));
            MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
                const __m256i inputs = _mm256_set1_epi32(load<int32_t>(in.activations(t, quad)));
                const __m256i mask = _mm256_set1_epi32(kForm.masked ? load<int32_t>(in.masks(t, quad)) : 0);
                MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
                    const __m256i products = kForm.masked ? _mm256_maddubs_epi16(inputs, codes[v] ^ mask)
                                                          : _mm256_maddubs_epi16(codes[v], inputs);
                    sums[t][v] = quad % kRun == 0 ? products : _mm256_add_epi16(sums[t][v], products);
                    settle(sums[t][v]);
                    if (quad % kRun != kRun - 1) continue;
                    __m256i dot = _mm256_add_epi32(_mm256_madd_epi16(sums[t][v], _mm256_set1_epi16(1)),
                                                   as<__m256i>(quad < kRun ? splat<U>(in.start(t)) : dots[t][v]));
                    settle(dot);
                    dots[t][v] = as<U>(dot);
                }
            }
        }
    }
};

}  // namespace

extern constinit const Kernels kKernels = KernelTable<Isa>::make();

}  // namespace moeblas::impl::cpu::avx2
