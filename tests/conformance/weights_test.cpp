#include <algorithm>

#include "conformance/harness.hpp"

namespace moeblas::test {
namespace {

MOEBLAS_CONFORMANCE_SUITE(Packing, kTargets);

void expect_unpacks_to(const moeblas_tensor& tensor, const std::vector<uint8_t>& expected) {
    for (int32_t borrow = 0; borrow <= (on_cpu() ? 1 : 0); ++borrow) {
        std::vector<uint8_t> bytes(expected.size(), 0xa5);
        Weights(device(), tensor, {.borrow = borrow}).unpack(bytes);
        const auto same = std::ranges::mismatch(bytes, expected).in1 - bytes.begin();
        if (same != std::ssize(bytes)) ADD_FAILURE() << "byte " << same << " differs, with borrow = " << borrow;
    }
}

TEST_P(Packing, UnpacksAnyBits) {
    Random random;
    for (const moeblas_type_info& info : weight_types()) {
        for (const auto& [experts, rows, about] : {std::array{1, 1, 1}, {3, 67, 727}, {2, 256, 1024}}) {
            const int64_t columns = whole_blocks(about, info.type);
            current_case = text(info.name, " E=", experts, " N=", rows, " K=", columns);
            const Tensor tensor = Tensor(info.type, experts, rows, columns).scramble(random);
            expect_unpacks_to(tensor.get(), tensor.bytes);
        }
    }
}

TEST_P(Packing, FollowsStrides) {
    constexpr int64_t kExperts = 3;
    constexpr int64_t kRows = 19;
    Random random;
    for (const moeblas_type_info& info : weight_types()) {
        current_case = info.name;
        const Tensor tensor = Tensor(info.type, kExperts, kRows, whole_blocks(90, info.type)).scramble(random);
        // Odd strides from an odd address.
        moeblas_tensor spread = tensor.get();
        spread.row_stride = tensor.row_bytes() + 5;
        spread.expert_stride = kRows * spread.row_stride + 11;
        std::vector<uint8_t> bytes(1 + kExperts * spread.expert_stride);
        for (int64_t row = 0; row < kExperts * kRows; ++row) {
            std::copy_n(&tensor.bytes[row * tensor.row_bytes()], tensor.row_bytes(),
                        &bytes[1 + row / kRows * spread.expert_stride + row % kRows * spread.row_stride]);
        }
        spread.data = &bytes[1];
        expect_unpacks_to(spread, tensor.bytes);
    }
}

TEST_P(Packing, HardlyGrows) {
    for (const moeblas_type_info& info : weight_types()) {
        current_case = info.name;
        const Tensor tensor(info.type, 2, 512, 2048);
        const double growth = static_cast<double>(Weights(device(), tensor.get()).bytes()) / tensor.bytes.size();
        EXPECT_GE(growth, 1);
        EXPECT_LE(growth, 1.04);
        if (on_cpu()) {
            EXPECT_EQ(Weights(device(), tensor.get(), {.borrow = 1}).bytes(), 0);
        }
    }
}

}  // namespace
}  // namespace moeblas::test
