#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdlib>
#include <string_view>

#include "base/error.hpp"
#include "cpu/kernels.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace moeblas::impl::cpu {

// clang-format off
namespace avx512 { extern const Kernels kKernels; }
namespace avx_vnni { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace neon_i8mm { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace portable { extern const Kernels kKernels; }
// clang-format on

std::vector<InstructionSet> instruction_sets() {
    std::vector<InstructionSet> sets;
#if defined(MOEBLAS_WITH_AVX2)
    // The builtin also checks that the system saves the registers, but not every compiler's knows these two bits.
    unsigned a = 0, b = 0, c = 0, d = 0;
    const bool has_f16c = __get_cpuid(1, &a, &b, &c, &d) != 0 && (c & bit_F16C) != 0;
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
#ifdef MOEBLAS_WITH_AVX512
    const bool has_avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & bit_AVXVNNI) != 0;
    const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
    sets.push_back({"avx512", has_avx512, &avx512::kKernels});
    sets.push_back({"avx-vnni", has_avx2 && has_avx_vnni, &avx_vnni::kKernels});
#endif
    sets.push_back({"avx2", has_avx2, &avx2::kKernels});
#elif defined(MOEBLAS_WITH_NEON)
    const bool has_dot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
    sets.push_back({"neon-i8mm", has_dot && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0, &neon_i8mm::kKernels});
    sets.push_back({"neon", has_dot, &neon::kKernels});
#endif
    sets.push_back({"portable", true, &portable::kKernels});
    return sets;
}

InstructionSet choose_instruction_set() {
    const char* variable = std::getenv("MOEBLAS_ISA");
    const std::string_view wanted = variable != nullptr ? variable : "";
    std::vector<std::string_view> available;
    for (const InstructionSet& set : instruction_sets()) {
        if (!set.available) continue;
        if (wanted.empty() || wanted == set.name) return set;
        available.emplace_back(set.name);
    }
    fail(MOEBLAS_UNSUPPORTED, "MOEBLAS_ISA is {:?}, but this processor and build have only {}", wanted,
         fmt::join(available, ", "));
}

}  // namespace moeblas::impl::cpu
