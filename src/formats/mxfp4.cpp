// MXFP4 as GGUF stores it: an E8M0 scale, then 32 E2M1 values in 16 bytes of nibbles.
#include <array>
#include <cmath>

#include "formats/block.hpp"

namespace moeblas::impl {
namespace {

struct Mxfp4 {
    static constexpr int kValues = 32, kBytes = 17;
    static constexpr Layout kLayout = kE2m1Direct;

    static void split(In block, Planes planes) {
        planes.scales[0] = block[0];
        split_nibbles<16>(block + 1, planes.codes);
    }
    static void join(Planes planes, Out block) {
        block[0] = planes.scales[0];
        join_nibbles<16>(planes.codes, block + 1);
    }

    // GGUF has no negative zero, and no NaN scale.
    static void decode(In block, float* values) {
        static constexpr std::array<double, 16> kE2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6};
        const double scale = std::ldexp(1.0, block[0] - 127);
        for (int j = 0; j < 16; ++j) {
            values[j] = static_cast<float>(scale * kE2m1[block[1 + j] % 16]);
            values[j + 16] = static_cast<float>(scale * kE2m1[block[1 + j] / 16]);
        }
    }
};

}  // namespace

Format mxfp4_format() { return block_format<Mxfp4>(MOEBLAS_MXFP4, "mxfp4"); }

}  // namespace moeblas::impl
