#include "formats/formats.hpp"

#include <array>

#include "formats/block.hpp"

namespace moeblas::impl {

std::span<const Format> formats() {
    static const std::array table = {
        f32_format(),  f16_format(),  bf16_format(), q4_0_format(), q5_0_format(),
        q8_0_format(), q4_k_format(), q5_k_format(), q6_k_format(), mxfp4_format(),
    };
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
