// PyTorch's OpenMP workers spin between its operators, so the library's own would have to fight them for the cores.
// A call on PyTorch's tensors therefore runs on PyTorch's workers, for as long as that is safe and fast.
#pragma once

#include <optional>

#include "moeblas/core.h"

namespace moeblas::python {

// Empty where the library's own threads are better: in a forked child, whose OpenMP would wait for workers that it does
// not have; for more threads than PyTorch has; and while its workers are short of cores.
std::optional<moeblas_threads> torch_threads(int32_t count);

}  // namespace moeblas::python
