// Host memory that calls borrow as their workspace, since fresh pages would cost a long prompt more than its products
// do. Layers and weights share the ownership, so the memory is given back with the last of them. The GIL guards it.
#pragma once

#include <memory>
#include <vector>

#include "moeblas/moeblas.hpp"

namespace moeblas::python {

class HostWorkspaces {
public:
    static std::shared_ptr<HostWorkspaces> shared() {
        static std::weak_ptr<HostWorkspaces> existing;
        std::shared_ptr<HostWorkspaces> found = existing.lock();
        if (found == nullptr) existing = found = std::make_shared<HostWorkspaces>();
        return found;
    }

    Buffer take(const Device& host, int64_t bytes) {
        if (!idle_.empty()) {
            Buffer last = std::move(idle_.back());
            idle_.pop_back();
            if (last.bytes() >= bytes) return last;
        }
        return {host, bytes};
    }
    void put_back(Buffer workspace) { idle_.push_back(std::move(workspace)); }

private:
    std::vector<Buffer> idle_;
};

}  // namespace moeblas::python
