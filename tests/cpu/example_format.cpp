// The format of docs/internals/extending.md, which kernels_test.cpp runs beside the library's own.
#include "formats/wiring.hpp"

namespace moeblas::impl {
namespace {

// 16 bytes in which neighbours share a byte, then an f16 scale. A weight is scale * (code - 8).
struct Pairs {
    static constexpr int kValues = 32, kBytes = 18;
    static constexpr Layout kLayout = kUint4Direct;

    static void wire(auto stored, Planes planes) {
        for (int64_t i = 0; i < kValues; ++i) stored.field(0, 4 * i, {planes.codes + i, 4});
        stored.bytes(16, planes.scales, 2);
    }

    static void decode(In block, float* values) {
        for (int i = 0; i < kValues; ++i) {
            const int code = i % 2 == 0 ? block[i / 2] % 16 : block[i / 2] / 16;
            values[i] = load_f16(block + 16) * static_cast<float>(code - 8);
        }
    }
};

}  // namespace

std::vector<Format> example_formats() { return {block_format<Wired<Pairs>>(300, "q4_pairs")}; }

}  // namespace moeblas::impl
