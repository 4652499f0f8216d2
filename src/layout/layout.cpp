#include "layout/layout.hpp"

#include <fmt/core.h>

namespace moeblas::impl {

std::string describe(const Layout& layout) {
    if (layout.is_float()) return layout.codes == Codes::kBf16 ? "bf16" : fmt::format("f{}", layout.bits);
    const std::string codes = layout.codes == Codes::kE2m1 ? "e2m1" : fmt::format("uint{}", layout.bits);
    const char* scales = layout.scales == Scales::kF16 ? "f16" : layout.scales == Scales::kE8m0 ? "e8m0" : "two-level";
    return fmt::format("{} with {} scales{} per {}", codes, scales, layout.has_minimum ? " and minimums" : "",
                       layout.group);
}

}  // namespace moeblas::impl
