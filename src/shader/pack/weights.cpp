#include "shader/pack/weights.hpp"

#include <algorithm>

#include "os/parallel.hpp"

namespace moeblas::impl::shader {
namespace {

constexpr int64_t kBatchBytes = 32 << 20;
constexpr uint32_t kDequantizeThreads = 128;

Program dequantize_program(const Layout& layout) {
    Program program{"dequantize_matrix", kPointersOf<DequantizeParams>, Arithmetic::kFloat,
                    group_constants(kDequantizeThreads, 0, 0, 0)};
    set_layout(program.constants, layout);
    return program;
}

}  // namespace

template <class Body>
void PackedWeights::for_batches(const Body& body) const {
    const int64_t batch =
        std::min(pieces_[0].strips, std::max<int64_t>(kBatchBytes / strip_bytes_, context_.threads()));
    std::vector<uint32_t> staging(batch * strip_bytes_ / 4);
    for (const Piece& piece : pieces_) {
        for (int64_t first = 0; first < piece.strips; first += batch) {
            body(Address{piece.memory.get(), first * strip_bytes_}, piece.first_strip + first,
                 std::min(batch, piece.strips - first), staging.data());
        }
    }
}

template <class Body>
void PackedWeights::for_rows(int64_t first, int64_t strips, uint32_t* staging, const Body& body) const {
    // Columns past the matrix's edge are never written, and so stay zero.
    const PlaneRows blank(records_.layout, 1, round_up(shape_.columns, kBlockValues * records_.period));
    std::vector<PlaneRows> scratches(context_.threads(), blank);
    for_each_index(strips, context_.threads(), [&](int64_t i, int thread) {
        const int64_t expert = (first + i) / expert_strips_;
        const int64_t row = (first + i) % expert_strips_ * kStripChannels;
        for (int channel = 0; channel < kStripChannels && row + channel < shape_.rows; ++channel)
            body(expert, row + channel, scratches[thread][0], channel, staging + i * strip_bytes_ / 4);
    });
}

PackedWeights::PackedWeights(Context& context, const HostTensor& tensor)
    : context_(context),
      records_(tensor.layout),
      shape_(tensor.shape),
      expert_strips_(ceil_div(shape_.rows, kStripChannels)),
      strip_bytes_(4 * records_.strip_words(shape_.columns)),
      table_(context.table(tensor.layout)),
      dequantize_(context.kernel(dequantize_program(tensor.layout))) {
    const int64_t strips = shape_.experts * expert_strips_;
    const int64_t most = std::max<int64_t>(context.largest_piece() / strip_bytes_, 1);
    if (strips > INT32_MAX) fail(MOEBLAS_UNSUPPORTED, "a tensor may have 2^36 rows in all, but has {}", 32 * strips);
    for (int64_t first = 0; first < strips; first += most) {
        const int64_t count = std::min(most, strips - first);
        pieces_.push_back(
            {first, count, Memory(context.driver().allocate_weights(count * strip_bytes_), {&context.driver()})});
    }
    for_batches([&](Address address, int64_t first, int64_t count, uint32_t* staging) {
        std::fill_n(staging, count * strip_bytes_ / 4, 0);
        for_rows(first, count, staging,
                 [&](int64_t expert, int64_t row, const Planes& planes, int channel, uint32_t* strip) {
                     tensor.codec.split(tensor.row(expert, row), shape_.columns, planes);
                     pack_channel(records_, planes, shape_.columns, channel, strip);
                 });
        context.driver().write(address, staging, count * strip_bytes_);
    });
}

void PackedWeights::unpack(const MutableHostTensor& to) const {
    for_batches([&](Address address, int64_t first, int64_t count, uint32_t* staging) {
        context_.driver().read(address, staging, count * strip_bytes_);
        for_rows(first, count, staging,
                 [&](int64_t expert, int64_t row, const Planes& planes, int channel, uint32_t* strip) {
                     unpack_channel(records_, strip, shape_.columns, channel, planes);
                     to.codec.join(planes, shape_.columns, to.row(expert, row));
                 });
    });
}

void PackedWeights::dequantize(int64_t first, int64_t count, const View& to, Stream stream) const {
    for (const Piece& piece : pieces_) {
        const int64_t begin = std::max(first * expert_strips_, piece.first_strip);
        const int64_t end = std::min((first + count) * expert_strips_, piece.first_strip + piece.strips);
        if (begin >= end) continue;
        const DequantizeParams params{.weights = {piece.memory.get(), (begin - piece.first_strip) * strip_bytes_},
                                      .codebook = table_,
                                      .y = to.address,
                                      .first_strip = static_cast<uint32_t>(begin - first * expert_strips_),
                                      .strips = static_cast<uint32_t>(end - begin),
                                      .n = static_cast<uint32_t>(shape_.rows),
                                      .columns = static_cast<uint32_t>(shape_.columns),
                                      .y_element = static_cast<uint32_t>(to.element),
                                      .y_stride = stride_of(to)};
        const int64_t blocks = (end - begin) * ceil_div(shape_.columns, kBlockValues);
        launch(dequantize_, params, ceil_div(blocks, dequantize_.threads() / kStripChannels), stream);
    }
}

}  // namespace moeblas::impl::shader
