// NEON with i8mm. smmla multiplies 2 tokens by 2 rows over 8 columns, twice the work of an sdot. It wants rows in
// pairs, so only staged weights use it; a few tokens take sdot on the packed chunk. Tiles of 8 rows by up to 6 tokens.
#include "cpu/isa/neon.hpp"
#include "cpu/simd/table.hpp"

namespace moeblas::impl::cpu::neon_i8mm {
namespace {

struct Isa : Neon<Isa> {
    static constexpr int kDirectTileTokens = 4;
    static constexpr int direct_tokens(Layout /*layout*/) { return 4; }
    static constexpr int tile_tokens(CodeForm /*form*/) { return 6; }
    static constexpr int tile_vectors(CodeForm /*form*/, int tokens) { return tokens <= 2 ? 4 : 2; }

    // Two quads of four rows become eight columns of rows 0 and 1, and of rows 2 and 3.
    MOEBLAS_INLINE static void arrange_for_stage(U (&codes)[kQuads]) {
        MOEBLAS_UNROLL for (int quad = 0; quad < kQuads; quad += 2) {
            const U first_rows = vzip1q_u32(codes[quad], codes[quad + 1]);
            codes[quad + 1] = vzip2q_u32(codes[quad], codes[quad + 1]);
            codes[quad] = first_rows;
        }
    }

    template <class Operands, int kTokens, int kVectors>
    MOEBLAS_INLINE static void dot(const Operands& in, U (&dots)[kTokens][kVectors]) {
        if constexpr (!Operands::kStaged) return Neon::dot(in, dots);

        // An odd last token is paired with itself.
        constexpr int kPairs = (kTokens + 1) / 2;
        const auto second = [](int pair) { return 2 * pair + 1 < kTokens ? 2 * pair + 1 : 2 * pair; };
        I squares[kPairs][kVectors][2];
        MOEBLAS_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
            const U start = vcombine_u32(vdup_n_u32(in.start(2 * pair)), vdup_n_u32(in.start(second(pair))));
            MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) squares[pair][v][0] = squares[pair][v][1] = as<I>(start);
        }
        MOEBLAS_UNROLL for (int quad = 0; quad < Operands::kGroupQuads; quad += 2) {
            int8x16_t inputs[kPairs];
            MOEBLAS_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
                inputs[pair] =
                    vcombine_s8(vld1_s8(in.activations(2 * pair, quad)), vld1_s8(in.activations(second(pair), quad)));
            }
            MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
                MOEBLAS_UNROLL for (int half = 0; half < 2; ++half) {
                    const auto codes = as<int8x16_t>(in.codes(quad + half, v));
                    MOEBLAS_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
                        squares[pair][v][half] = vmmlaq_s32(squares[pair][v][half], inputs[pair], codes);
                    }
                }
            }
        }
        MOEBLAS_UNROLL for (int t = 0; t < kTokens; ++t) {
            MOEBLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
                const U first_rows = as<U>(squares[t / 2][v][0]);
                const U last_rows = as<U>(squares[t / 2][v][1]);
                dots[t][v] = t % 2 == 0 ? low_halves(first_rows, last_rows) : high_halves(first_rows, last_rows);
            }
        }
    }
};

}  // namespace

extern constinit const Kernels kKernels = KernelTable<Isa>::make();

}  // namespace moeblas::impl::cpu::neon_i8mm
