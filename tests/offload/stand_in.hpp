// A card and a host for the expert cache, both on the CPU. The card has a stream that runs on a thread of its own, and
// slots that hold noise until an upload ends. So a slot that is read at the wrong time gives a wrong result, and
// ThreadSanitizer sees it.
#pragma once

#include <atomic>
#include <chrono>

#include "moeblas/moeblas.hpp"

namespace moeblas::test {

// A test may change these while the cache runs.
struct Troubles {
    std::atomic<std::chrono::milliseconds> upload_delay{}, host_delay{};
    std::atomic<bool> uploads_fail = false, uploads_stall = false, host_fails = false, captures = false;
};

Device stand_in_card(Troubles& troubles);
Device stand_in_host(Troubles& troubles);

}  // namespace moeblas::test
