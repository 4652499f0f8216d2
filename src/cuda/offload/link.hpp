// An expert cache's way to a CUDA card.
#pragma once

#include "backend/link.hpp"
#include "cuda/pack/packer.hpp"

namespace moeblas::impl::cuda {

std::unique_ptr<Link> make_link(const DeviceContext& device, Packer& packer);

}  // namespace moeblas::impl::cuda
