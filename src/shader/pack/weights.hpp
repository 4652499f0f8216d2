// A tensor on the device, in the order of records.hpp.
#pragma once

#include "shader/pack/records.hpp"
#include "shader/runtime/context.hpp"

namespace moeblas::impl::shader {

class PackedWeights final : public Weights {
public:
    // Some strips, counted over all the experts, in one allocation. Tensors of one shape and layout are cut alike.
    struct Piece {
        int64_t first_strip, strips;
        Memory memory;
    };

    PackedWeights(Context& context, const HostTensor& tensor);

    int64_t bytes() const override { return shape_.experts * expert_strips_ * strip_bytes_; }
    void unpack(const MutableHostTensor& to) const override;
    void dequantize(int64_t first, int64_t count, const View& to, Stream stream) const override;

    const std::vector<Piece>& pieces() const { return pieces_; }

private:
    // Calls body(address, first strip, strips, staging memory) for a few MiB at a time.
    template <class Body>
    void for_batches(const Body& body) const;
    // Calls body(expert, row, planes, channel, strip) for each row of a batch, on the host's threads.
    template <class Body>
    void for_rows(int64_t first, int64_t strips, uint32_t* staging, const Body& body) const;

    Context& context_;
    Records records_;
    Shape shape_;
    int64_t expert_strips_, strip_bytes_;
    Address table_;
    const Kernel& dequantize_;
    std::vector<Piece> pieces_;
};

}  // namespace moeblas::impl::shader
