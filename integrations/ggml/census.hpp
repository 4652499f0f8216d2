// The weights in the newest context's graphs, for the line that tells the user that the plug-in is at work.
#pragma once

#include <map>
#include <mutex>
#include <string>

#include "patterns.hpp"

namespace moeblas::ggml {

class Census {
public:
    void restart();
    void note(const Tensor& product, bool packed);
    // Says nothing that it has just said.
    void announce(std::string_view kernels);

private:
    struct Entry {
        size_t bytes;
        bool packed, dense;
    };
    std::mutex mutex_;
    std::map<const void*, Entry> stacks_;
    std::string last_line_;
};

}  // namespace moeblas::ggml
