#include "cuda/heuristics/rates.hpp"

#include <gtest/gtest.h>

#include <utility>

namespace moeblas::impl::cuda {
namespace {

TEST(Rates, AutoIsInt8OnAGeForceAndNotInADataCentre) {
    for (const auto& [major, minor] : {std::pair{8, 6}, {8, 7}, {8, 9}, {12, 0}, {12, 1}}) {
        EXPECT_TRUE(prefers_int8(tensor_cycles(major, minor))) << major << '.' << minor;
    }
    for (const auto& [major, minor] : {std::pair{8, 0}, {9, 0}, {10, 0}, {10, 3}, {11, 0}}) {
        EXPECT_FALSE(prefers_int8(tensor_cycles(major, minor))) << major << '.' << minor;
    }
}

}  // namespace
}  // namespace moeblas::impl::cuda
