// Runs a model's products on moeblas inside llama.cpp's own CUDA back end. A device of our own would make the host wait
// at each change of back end, twice a layer. So the plug-in replaces a few entries in the tables of ggml's CUDA device,
// which keeps its name, its stream and every other step.
//
//     find_function     offers llama.cpp a second buffer type for the card, which packs what is written to it
//     supports_node     turns weights that moeblas can pack away from the first type, so that they go there
//     start             gives each back end a Session, which cuts its graphs around those weights' products
#pragma once

#include "../abi.hpp"

namespace moeblas::ggml::cuda {

// Once. Where it leaves the cards as they are, and the user did not ask for that, it says why.
void decorate_devices();

// Whether a card in use would run this step of a block of experts, with its weights left in host memory.
bool would_cache(const Tensor& node);

}  // namespace moeblas::ggml::cuda
