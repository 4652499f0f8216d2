#pragma once

#include <cstdint>

namespace moeblas::test {

// How often operator new has been called, by this program or by libmoeblas.
int64_t allocations();

}  // namespace moeblas::test
