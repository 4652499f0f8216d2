// Which experts get slots, and which cross the link.
#include <gtest/gtest.h>

#include "offload/rates.hpp"
#include "offload/residency.hpp"

namespace moeblas::impl::offload {
namespace {

using Uses = std::vector<uint32_t>;

bool admits(Residency& residency, int32_t entry, bool needed = false) {
    residency.rank_victims(4);
    const bool admitted = residency.admit(entry, needed).has_value();
    if (admitted) residency.arrive(entry, true);
    return admitted;
}

TEST(Residency, OnlyAClearlyBusierExpertTakesASlot) {
    Residency residency(4, 2);
    residency.learn(0, Uses{40, 20, 21, 47}, 1);
    EXPECT_TRUE(admits(residency, 0) && admits(residency, 1));
    EXPECT_FALSE(admits(residency, 2));
    EXPECT_TRUE(admits(residency, 3));
    EXPECT_EQ(residency[1].state, Residency::State::kAbsent);
    EXPECT_TRUE(admits(residency, 2, true));
    EXPECT_EQ(residency[0].state, Residency::State::kAbsent);
}

TEST(Residency, ARateHalvesInItsHalfLifeEvenAsTheTotalsWrapAround) {
    Residency residency(2, 1);
    residency.learn(0, Uses{UINT32_MAX - 9, 0}, 1);
    EXPECT_FLOAT_EQ(residency[0].rate, 1);
    residency.learn(0, Uses{UINT32_MAX - 9, 128}, 1);
    EXPECT_FLOAT_EQ(residency[0].rate, 0.5F);
    residency.learn(0, Uses{118, 128}, 1);
    EXPECT_FLOAT_EQ(residency[0].rate, 0.75F);
}

TEST(Residency, NeitherHeldNorArrivingExpertsAreEvicted) {
    Residency residency(3, 2);
    ASSERT_TRUE(admits(residency, 0));
    residency.rank_victims(2);
    ASSERT_TRUE(residency.admit(1, true));
    residency.hold(0);
    EXPECT_FALSE(admits(residency, 2, true));
    residency.start_round();
    EXPECT_TRUE(admits(residency, 2, true));
    std::vector<int32_t> changed;
    residency.take_changes([&](int32_t entry) { changed.push_back(entry); });
    EXPECT_EQ(changed, (std::vector{0, 2}));
}

TEST(Rates, NoOtherDivisionEndsSooner) {
    const HostExperts layer{.tensors = {HostTensor{.codec = {nullptr, nullptr, 1, 1}, .shape = {8, 1, 1}}}};
    const std::vector rows = {200, 90, 40, 12, 5, 2, 1, 1};
    for (const double upload : {0.1, 3.0, 20.0, 100.0, 1000.0}) {
        for (const double backlog : {0.0, 50.0}) {
            const Rates rates{upload, 0, 4, 1};
            const auto end_with = [&](size_t uploads) {
                double on_host = 0;
                for (size_t at = uploads; at < rows.size(); ++at) on_host += rates.compute(layer, rows[at]);
                return std::max(on_host, uploads > 0 ? backlog + upload * static_cast<double>(uploads) : 0);
            };
            for (size_t other = 0; other <= rows.size(); ++other)
                EXPECT_LE(end_with(rates.experts_to_upload(layer, rows, backlog)), end_with(other)) << upload;
        }
    }
}

}  // namespace
}  // namespace moeblas::impl::offload
