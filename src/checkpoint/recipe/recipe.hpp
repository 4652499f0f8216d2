#pragma once

#include <memory>

#include "checkpoint/recipe/moe_block.hpp"
#include "moeblas/model.h"

namespace moeblas::impl {

// A block as moeblas_layer_create takes it. It points into the mapped files where it can, and owns the rest.
class Recipe {
public:
    // The options' experts must be the block's.
    Recipe(const MoeBlock& block, const moeblas_load_options& options);
    Recipe(const Recipe&) = delete;
    Recipe& operator=(const Recipe&) = delete;
    ~Recipe() { forget_pages(); }

    const moeblas_layer_desc& desc() const { return desc_; }

private:
    class ExpertStack;

    template <class T>
    T* keep(T value);
    const float* keep_floats(const std::optional<TensorView>& array);
    const moeblas_tensor* load_matrix(const LinearWeight& matrix, const std::optional<MoeBlock::Norms>& norms = {});
    const int32_t* load_token_experts(const TensorView& table, int32_t experts);
    const moeblas_experts* load_experts(const ExpertWeights& from, std::span<const int32_t> chosen,
                                        const moeblas_load_options& options);
    void forget_pages() const;

    std::vector<const FileTensor*> tensors_;
    std::vector<std::shared_ptr<const void>> parts_;
    moeblas_layer_desc desc_{sizeof(moeblas_layer_desc)};
};

}  // namespace moeblas::impl
