// Programs open a folder once for each layer, and a large model's index and headers take seconds to read. So what was
// read of the last folder is kept, and serves again if none of its files has changed. Its shards are mapped only while
// the model is open, so that deleting them frees the disk.
#pragma once

#include "checkpoint/model.hpp"

namespace moeblas::impl::safetensors {

std::shared_ptr<const Model> open_folder(const std::string& path);

}  // namespace moeblas::impl::safetensors
