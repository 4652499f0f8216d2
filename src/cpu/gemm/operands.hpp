// What a pass multiplies: the kernels that a plan chooses for its weights, and the inputs that a call prepares for
// them.
#pragma once

#include <optional>
#include <string>

#include "cpu/gemm/pass.hpp"
#include "cpu/plans.hpp"

namespace moeblas::impl::cpu {

// The kernels of a main product and perhaps a gate, which read the same x.
struct Choice {
    Choice(const Context& context, const Layout& main_layout, const std::optional<Layout>& gate_layout,
           Precision precision);

    std::array<const Pipeline*, 2> main{}, gate{};  // by Units
    int32_t least_matrix_pairs = INT32_MAX;
    std::string text;
};

// A pass, with its inputs in a workspace.
class Operands {
public:
    // What x has a row for. Reordered columns differ from expert to expert.
    enum Source : uint8_t { kTokens, kReorderedTokens, kPairs, kEarlierPass };
    struct Sizes {
        int64_t tokens;
        int32_t top_k;
        int64_t columns;
        Source source = kTokens;
    };

    Operands(const Choice& choice, const Sizes& sizes, WorkspaceAllocator& allocator);

    // The pairs must be valid. What becomes of the results is left to the caller.
    Pass& bind(const Pairs& pairs, int64_t rows, const Projection& main, const Projection& gate);
    // The inputs of a token's pairs. `present` may be null if all are, and only reordered columns need `ids`.
    void prepare(const Kernels& kernels, const View& x, int64_t token, const uint8_t* present = nullptr,
                 const ExpertIds& ids = {}) const;

private:
    Pass pass_{};
    Source source_;
    int32_t* matrix_rows_ = nullptr;  // by position: the pair's sorted index, or -1 if the vector units take it
};

}  // namespace moeblas::impl::cpu
