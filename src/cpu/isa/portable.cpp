#include "cpu/isa/portable.hpp"

#include "cpu/simd/table.hpp"

namespace moeblas::impl::cpu::portable {
namespace {

struct Isa : Portable<Isa> {};

}  // namespace

extern constinit const Kernels kKernels = KernelTable<Isa>::make();

}  // namespace moeblas::impl::cpu::portable
