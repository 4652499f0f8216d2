#include "checkpoint/recipe/moe_block.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <utility>

#include "checkpoint/limits.hpp"

namespace moeblas::impl {

LinearWeight LinearWeight::as_stored(const TensorView& stored, int64_t rows, int64_t columns) {
    return {stored, find_format(stored.tensor().as_weights().type), rows, columns};
}

LinearWeight LinearWeight::half(int which, bool interleaved) const {
    if (rows % 2 != 0) stored.refuse(MOEBLAS_BAD_FILE, "holds gate and up, but has an odd number of rows, {}", rows);
    LinearWeight half = *this;
    half.rows = rows / 2;
    half.first_row = interleaved ? which : which * half.rows;
    half.row_step = interleaved ? 2 : 1;
    return half;
}

RowConverter LinearWeight::converter() const {
    RowConverter all{[from = stored.data(), bytes = format->row_bytes(columns)](int64_t row, std::byte* to) {
        std::copy_n(from + row * bytes, bytes, to);
    }};
    if (convert) all = convert();
    if (scale) all.scale *= scale->floats()[0];
    all.write_row = [write = std::move(all.write_row), first = first_row, step = row_step](int64_t row, std::byte* to) {
        write(first + row * step, to);
    };
    return all;
}

void LinearWeight::decode(float* values) const {
    const RowConverter from = converter();
    std::vector<std::byte> blocks(format->row_bytes(columns));
    std::vector<float> decoded(columns);
    for (int64_t row = 0; row < rows; ++row, values += columns) {
        from.write_row(row, blocks.data());
        format->decode(blocks.data(), columns, decoded.data());
        for (int64_t k = 0; k < columns; ++k) values[from.order.empty() ? k : from.order[k]] = from.scale * decoded[k];
    }
}

void LinearWeight::require_sizes(int64_t expected_rows, int64_t expected_columns) const {
    if (rows != expected_rows || columns != expected_columns) {
        stored.refuse(MOEBLAS_BAD_FILE, "of shape [{}] holds {} outputs of {} inputs, where {} of {} were expected",
                      fmt::join(stored.tensor().shape, ", "), rows, columns, expected_rows, expected_columns);
    }
    if (std::max(rows, columns) > MOEBLAS_MAX_WIDTH)
        stored.refuse(MOEBLAS_UNSUPPORTED, "is {} by {}, and the limit is {}", rows, columns, +MOEBLAS_MAX_WIDTH);
    if (columns % format->columns_multiple() != 0) {
        stored.refuse(MOEBLAS_UNSUPPORTED, "has rows of {} values, and {} needs a multiple of {}", columns,
                      format->name, format->columns_multiple());
    }
}

void ExpertWeights::check(int64_t hidden) const {
    const int64_t width = down[0].columns;
    for (const std::vector<LinearWeight>* projection : {&down, &gate, &up}) {
        for (const LinearWeight& matrix : *projection) {
            matrix.require_sizes(projection == &down ? hidden : width, projection == &down ? width : hidden);
            if (const LinearWeight& first = projection->front(); matrix.format != first.format) {
                matrix.stored.refuse(MOEBLAS_UNSUPPORTED, "is {} and {:?} is {}, but a layer's experts must be alike",
                                     matrix.format->name, first.stored.tensor().name, first.format->name);
            }
        }
    }
}

void MoeBlock::set_token_experts(const TensorView& table) {
    const int64_t vocabulary = table.of_type({"i32", "i64"}).of_rank(2, "vocabulary, experts a token").shape()[0];
    token_experts = table.of_shape({vocabulary, routing.top_k});
    routing.groups = routing.groups_used = 0;
}

void MoeBlock::scale_output(float factor) {
    if (factor == 1 || !shared) return;
    routing.scale = factor * (routing.scale != 0 ? routing.scale : 1);
    shared->output_scale = factor;
}

void LayerTensors::add(std::string_view name, const FileTensor& tensor) {
    // Where two shorten alike, the second keeps its full name, which no reader takes.
    if (!entries_.emplace(name, Entry{&tensor}).second) entries_.emplace(tensor.name, Entry{&tensor});
}

bool LayerTensors::any_starts_with(std::string_view start) const {
    const auto found = entries_.lower_bound(start);
    return found != entries_.end() && found->first.starts_with(start);
}

const FileTensor* LayerTensors::peek(std::string_view name) const {
    const auto found = entries_.find(name);
    return found != entries_.end() ? found->second.tensor : nullptr;
}

std::optional<TensorView> LayerTensors::take_if_there(std::string_view name) {
    const auto found = entries_.find(name);
    if (found == entries_.end()) return {};
    if (!std::exchange(found->second.taken, true)) taken_.push_back(found->second.tensor);
    return TensorView(*found->second.tensor);
}

TensorView LayerTensors::take(std::string_view name) {
    if (const std::optional<TensorView> array = take_if_there(name)) return *array;
    fail(MOEBLAS_BAD_FILE, "tensor {:?} is missing", prefix + std::string(name));
}

std::vector<const FileTensor*> LayerTensors::finish(std::string_view architecture) const {
    for (const auto& [name, entry] : entries_) {
        if (!entry.taken) {
            fail(MOEBLAS_UNSUPPORTED,
                 "tensor {:?} has no place in a {} block, and ignoring it would give wrong results", entry.tensor->name,
                 architecture);
        }
    }
    return taken_;
}

std::optional<LayerName> split_name(const FileTensor& tensor, std::string_view prefix) {
    const std::string& name = tensor.name;
    if (!name.starts_with(prefix)) return {};
    uint64_t index = 0;
    const auto [dot, error] = std::from_chars(&name[prefix.size()], &name[name.size()], index);
    if (error != std::errc() || *dot != '.') return {};
    if (index >= kMaxLayers) fail(MOEBLAS_BAD_FILE, "tensor {:?} is past the limit of {} layers", name, kMaxLayers);
    return LayerName{index, dot + 1};
}

}  // namespace moeblas::impl
