#include <fmt/format.h>
#include <fmt/ranges.h>

#include <string_view>

#include "base/error.hpp"
#include "cpu/kernels.hpp"
#include "os/processors.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace moeblas::impl::cpu {

// clang-format off
namespace avx512 { extern const Kernels kKernels, kKernelsForIntel, kKernelsForAmd, kKernelsWithAmx; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon_i8mm { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

std::vector<InstructionSet> instruction_sets() {
#if defined(__x86_64__)
    // The builtin also checks that the system saves the registers, but not every compiler's knows these two bits.
    unsigned a = 0, b = 0, c = 0, d = 0;
    const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) != 0 && (c & bit_F16C) != 0;
    [[maybe_unused]] const bool has_avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & bit_AVXVNNI) != 0;
    [[maybe_unused]] const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
    [[maybe_unused]] const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                                             __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
    [[maybe_unused]] const bool has_vbmi = __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("gfni");
    constexpr unsigned kAmxTileAndBf16 = 5U << 22;
    [[maybe_unused]] const bool has_amx = __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (~d & kAmxTileAndBf16) == 0;
#elif defined(__aarch64__)
    [[maybe_unused]] const bool has_dot = has_arm_dot_products();
    [[maybe_unused]] const bool has_i8mm = has_arm_i8mm();
#endif
    return {
#ifdef MOEBLAS_WITH_AVX512
        {"amx", has_avx2 && has_avx512 && has_vbmi && has_amx, &avx512::kKernelsWithAmx, request_tile_registers},
        {"avx512", has_avx2 && has_avx512,
         !has_vbmi                 ? &avx512::kKernels
         : __builtin_cpu_is("amd") ? &avx512::kKernelsForAmd
                                   : &avx512::kKernelsForIntel},
#endif
#ifdef MOEBLAS_WITH_AVX_VNNI
        {"avx-vnni", has_avx2 && has_avx_vnni, &avx_vnni::kKernels},
#endif
#ifdef MOEBLAS_WITH_AVX2
        {"avx2", has_avx2, &avx2::kKernels},
#endif
#ifdef MOEBLAS_WITH_NEON_I8MM
        {"neon-i8mm", has_dot && has_i8mm, &neon_i8mm::kKernels},
#endif
#ifdef MOEBLAS_WITH_NEON
        {"neon", has_dot, &neon::kKernels},
#endif
        {"portable", true, &portable::kKernels},
    };
}

InstructionSet choose_instruction_set(const KernelChoice& wanted) {
    std::vector<std::string_view> available;
    bool is_reached = wanted.name.empty();
    for (const InstructionSet& set : instruction_sets()) {
        if (!set.available) continue;
        // If the system refuses what a set needs, the next best runs, under its own name.
        is_reached |= wanted.name == set.name;
        if (is_reached && set.make_ready()) return set;
        available.emplace_back(set.name);
    }
    fail(MOEBLAS_UNSUPPORTED, "{} is {:?}, but this processor and build have only {}", wanted.source, wanted.name,
         fmt::join(available, ", "));
}

}  // namespace moeblas::impl::cpu
