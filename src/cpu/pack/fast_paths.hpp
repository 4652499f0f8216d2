// How one instruction set reads one format, faster than pack_row does.
#pragma once

#include <optional>

#include "cpu/kernels.hpp"

namespace moeblas::impl::cpu {

struct FastPaths {
    std::optional<Transposition> transposition;
    const BlockKernels* blocks = nullptr;  // those that are compiled for the order of the format's blocks, if any
};

// Takes block kernels only if they agree with pack_row on random blocks, so that they need not know formats by name.
FastPaths find_fast_paths(const Layout& layout, const RowCodec& codec, const Kernels& kernels);

}  // namespace moeblas::impl::cpu
