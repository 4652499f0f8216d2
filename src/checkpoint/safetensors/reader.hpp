// A model folder: config.json, and safetensors shards with their index.
#pragma once

#include "checkpoint/model.hpp"
#include "checkpoint/safetensors/config.hpp"

namespace moeblas::impl::safetensors {

// Whether the path is a folder, or a safetensors file.
bool recognizes(const std::string& path);

// The path itself, or the folder that has the file.
std::string folder_of(const std::string& path);

// Maps the shards, and fills in all of `model`.
void read(const std::string& path, Model& model);

// Where config.json has the language model's keys: at its top, or in the text_config of a multimodal model.
std::string text_prefix(const Config& config);

// Fills in model.layers and model.matrices. A layer that cannot run gets an obstacle.
void find_layers(const Config& config, Model& model);

}  // namespace moeblas::impl::safetensors
