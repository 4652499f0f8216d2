#include "card_storage.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>

#include "../host.hpp"
#include "../storage.hpp"

namespace moeblas::ggml::cuda {
namespace {

const Api3::TypeTable& table_of(BufferType* type) { return *reinterpret_cast<const Api3::TypeTable*>(type); }
Card& owner_of(BufferType* type) { return *static_cast<Card*>(table_of(type).context); }
const char* type_name(BufferType* type) { return owner_of(type).type_name.c_str(); }

size_t plain_bytes(const Tensor& stack) { return stack.extent[2] * stack.stride[2]; }

int64_t packed_bytes(const Card& card, const Rows& part) {
    constexpr int64_t kAlignment = MOEBLAS_WEIGHTS_ALIGNMENT;
    return (Weights::size(*card.device, describe(part, nullptr)) + kAlignment - 1) / kAlignment * kAlignment;
}

void* base_of(const StockBuffer& buffer) { return call<void*>("ggml_backend_buffer_get_base", buffer.get()); }

class PlacedStack : public Stack {
public:
    PlacedStack(const Card& card, const Tensor& stack, const void* from)
        : Stack(stack, true, [&, offset = int64_t{0}](const Rows& part) mutable {
              const int64_t bytes = packed_bytes(card, part);
              return Weights::in(*card.device, describe(part, from),
                                 {stack.data, std::exchange(offset, offset + bytes), bytes});
          }) {}

    const Tensor& plain(const Card& card, const Tensor& stack) const {
        std::call_once(copied_, [&] {
            plain_buffer_ = allocate_stock(card, stock_bytes(card, stack));
            if (!plain_buffer_)
                throw std::runtime_error(fmt::format("the card has no room for a plain copy of {}", stack.name.data()));
            std::vector<std::byte> file(bytes());
            unpack(file.data());
            plain_ = copy_into(plain_buffer_, stack, file.data());
        });
        return plain_;
    }

private:
    mutable std::once_flag copied_;
    mutable StockBuffer plain_buffer_;
    mutable Tensor plain_{};
};

class CardStorage {
public:
    CardStorage(Card& card, StockBuffer memory) : card_(card), memory_(std::move(memory)) {}
    CardStorage(const CardStorage&) = delete;
    ~CardStorage() { ++card_.changes; }

    static CardStorage& of(const Buffer* buffer) { return *static_cast<CardStorage*>(host().fields(buffer).context); }
    void* base() const { return base_of(memory_); }

    Status place(Tensor& tensor) const {
        if (tensor.viewed != nullptr || is_worth_packing(tensor)) return Status::kSuccess;
        tensor.buffer = memory_.get();
        return call<Status>("ggml_backend_buffer_init_tensor", memory_.get(), &tensor);
    }

    const PlacedStack& held(const Tensor& stack) const {
        const auto found = held_.find(stack.data);
        if (found == held_.end()) throw std::runtime_error(fmt::format("{} was never written", stack.name.data()));
        return found->second;
    }
    const Tensor& plain(const Tensor& stack) const { return held(stack).plain(card_, stack); }

    void write(const Tensor& tensor, const void* from, size_t offset, size_t bytes) {
        const Tensor& stack = whole_of(tensor);
        std::vector<std::byte> patched;
        if (bytes != plain_bytes(stack)) {
            patched = contents(stack);
            std::memcpy(&patched[tensor.view_offset + offset], from, bytes);
        }
        ++card_.changes;
        held_.erase(stack.data);
        held_.try_emplace(stack.data, card_, stack, patched.empty() ? from : patched.data());
    }

    void read(const Tensor& tensor, void* to, size_t offset, size_t bytes) const {
        std::memcpy(to, &contents(whole_of(tensor))[tensor.view_offset + offset], bytes);
    }

    void clear(uint8_t value) {
        ++card_.changes;
        held_.clear();
        unwritten_ = std::byte{value};
        call<void>("ggml_backend_buffer_clear", memory_.get(), value);
    }

private:
    std::vector<std::byte> contents(const Tensor& stack) const {
        std::vector<std::byte> bytes(plain_bytes(stack), unwritten_);
        if (held_.contains(stack.data)) held(stack).unpack(bytes.data());
        return bytes;
    }

    Card& card_;
    StockBuffer memory_;
    std::map<const void*, PlacedStack> held_;
    std::byte unwritten_{};
};

constexpr BufferCalls kCardBufferCalls{
    .free = [](Buffer* buffer) { delete &CardStorage::of(buffer); },
    .base = [](Buffer* buffer) { return CardStorage::of(buffer).base(); },
    .place = [](Buffer* buffer, Tensor* tensor) { return CardStorage::of(buffer).place(*tensor); },
    .fill =
        [](Buffer* buffer, Tensor* tensor, uint8_t value, size_t offset, size_t bytes) {
            or_abort([&] { CardStorage::of(buffer).write(*tensor, std::vector(bytes, value).data(), offset, bytes); });
        },
    .write = [](Buffer* buffer, Tensor* tensor, const void* from, size_t offset,
                size_t bytes) { or_abort([&] { CardStorage::of(buffer).write(*tensor, from, offset, bytes); }); },
    .read = [](Buffer* buffer, const Tensor* tensor, void* to, size_t offset,
               size_t bytes) { or_abort([&] { CardStorage::of(buffer).read(*tensor, to, offset, bytes); }); },
    .clear = [](Buffer* buffer, uint8_t value) { CardStorage::of(buffer).clear(value); },
};

Buffer* allocate_on_card(BufferType* type, size_t bytes) {
    StockBuffer memory = allocate_stock(owner_of(type), bytes);
    if (!memory) return nullptr;
    return host().make_buffer(type, kCardBufferCalls, new CardStorage(owner_of(type), std::move(memory)), bytes);
}

// ggml requires at least the plain size.
size_t tensor_bytes(BufferType* type, const Tensor* tensor) {
    const Card& card = owner_of(type);
    if (!is_worth_packing(*tensor)) return stock_bytes(card, *tensor);
    size_t bytes = 0;
    or_abort([&] {
        for (const Rows& part : parts_of(*tensor)) bytes += packed_bytes(card, part);
    });
    return std::max(bytes, plain_bytes(*tensor));
}

}  // namespace

void FreeBuffer::operator()(Buffer* buffer) const { call<void>("ggml_backend_buffer_free", buffer); }

size_t stock_bytes(const Card& card, const Tensor& tensor) {
    return call<size_t>("ggml_backend_buft_get_alloc_size", card.stock_type(), &tensor);
}

StockBuffer allocate_stock(const Card& card, size_t bytes) {
    StockBuffer buffer(call<Buffer*>("ggml_backend_buft_alloc_buffer", card.stock_type(), bytes));
    if (buffer) call<void>("ggml_backend_buffer_set_usage", buffer.get(), Usage::kWeights);
    return buffer;
}

Tensor copy_into(const StockBuffer& buffer, Tensor like, const void* from) {
    like.buffer = nullptr;
    like.data = nullptr;
    call<Status>("ggml_backend_tensor_alloc", buffer.get(), &like, base_of(buffer));
    call<void>("ggml_backend_tensor_set", &like, from, size_t{0}, call<size_t>("ggml_nbytes", &like));
    return like;
}

Api3::TypeTable make_buffer_type(Card& card) {
    return {.name = type_name,
            .allocate = allocate_on_card,
            .alignment = [](BufferType*) -> size_t { return MOEBLAS_WEIGHTS_ALIGNMENT; },
            .tensor_bytes = tensor_bytes,
            .device = card.decorated,
            .context = &card};
}

bool is_worth_packing(const Tensor& tensor) {
    return is_weight_stack(tensor) && (is_quantized(tensor) || (tensor.extent[2] > 1 && tensor.type != MOEBLAS_F32));
}

Card* card_of(const Tensor& tensor) {
    const Buffer* buffer = whole_of(tensor).buffer;
    BufferType* type = buffer != nullptr ? host().fields(buffer).type : nullptr;
    return type != nullptr && table_of(type).name == type_name ? &owner_of(type) : nullptr;
}

bool reads_host_memory(const Tensor& node) { return has_source(node, is_in_own_buffer); }

bool takes_on_card(const Tensor& product) {
    const Tensor& stack = *product.source[0];
    return is_worth_packing(stack) && (card_of(stack) != nullptr || (is_in_own_buffer(stack) && !is_dense(product)));
}

const Stack& packed_stack(const Tensor& stack) { return CardStorage::of(stack.buffer).held(stack); }

void point_at_plain_copy(Tensor& copy) {
    const Tensor& stack = whole_of(copy);
    const Tensor& plain = CardStorage::of(stack.buffer).plain(stack);
    copy.data = static_cast<std::byte*>(plain.data) + copy.view_offset;
    copy.buffer = plain.buffer;
    copy.viewed = nullptr;
    copy.view_offset = 0;
}

}  // namespace moeblas::ggml::cuda
