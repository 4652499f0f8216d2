// Timing by graph replay, and the card's ceilings.
#pragma once

#include "backend/device.hpp"
#include "cuda/card.hpp"

namespace moeblas::impl::cuda {

void time_replays(const Card& card, const std::function<void(Stream)>& work, std::span<double> seconds);
Ceilings find_ceilings(const Card& card);

}  // namespace moeblas::impl::cuda
