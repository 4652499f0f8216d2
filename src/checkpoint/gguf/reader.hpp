// The GGUF container, versions 2 and 3: typed keys, a table of tensors, then their bytes.
#pragma once

#include "checkpoint/model.hpp"

namespace moeblas::impl::gguf {

class Metadata : public Keys {
public:
    struct Stored {
        uint32_t type;
        std::string_view bytes;  // in the mapped file
    };

    // False if the key is there already.
    bool add(std::string_view key, Stored value) { return values_.emplace(key, value).second; }

    std::optional<Value> find(std::string_view key) const override;
    std::vector<Value> elements(std::string_view key, int64_t count) const override;
    // The first key that starts so, or "".
    std::string_view first_starting_with(std::string_view start) const;

private:
    std::map<std::string_view, Stored> values_;
};

// Maps the file, and the other parts of a split model, and fills in all of `model`.
void read(const std::string& path, Model& model);

// Fills in model.layers and model.matrices. A layer that cannot run gets an obstacle.
void find_layers(const Metadata& metadata, Model& model);

}  // namespace moeblas::impl::gguf
