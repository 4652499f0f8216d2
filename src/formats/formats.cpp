#include "formats/formats.hpp"

#include <vector>

// A row for each file of formats, which defines that function.
// clang-format off
#define MOEBLAS_FAMILIES(ROW) \
    ROW(float_formats) \
    ROW(simple_formats) \
    ROW(k_quant_formats) \
    ROW(grid_formats) \
    ROW(nonlinear_formats) \
    ROW(ternary_formats) \
    ROW(fp4_formats) \
    ROW(own_formats)
// clang-format on

namespace moeblas::impl {

#define MOEBLAS_DECLARE(family) std::vector<Format> family();
#define MOEBLAS_CALL(family) family(),
MOEBLAS_FAMILIES(MOEBLAS_DECLARE)

std::span<const Format> formats() {
    // Never destroyed, since other threads may still be inside a call when the program exits.
    static const auto& table = *new std::vector<Format>([] {
        std::vector<Format> all;
        for (const std::vector<Format>& family : {MOEBLAS_FAMILIES(MOEBLAS_CALL)}) {
            for (const Format& format : family) all.push_back(format);
        }
        return all;
    }());
    return table;
}

const Format* find_format(moeblas_type type) {
    for (const Format& format : formats()) {
        if (format.type == type) return &format;
    }
    return nullptr;
}

const Format* find_format(std::string_view name) {
    for (const Format& format : formats()) {
        if (format.name == name) return &format;
    }
    return nullptr;
}

std::string format_names() {
    std::string names;
    for (const Format& format : formats()) names.append(names.empty() ? "" : ", ").append(format.name);
    return names;
}

}  // namespace moeblas::impl
