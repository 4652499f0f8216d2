// Runs a model in llama.cpp, and saves what goes into and comes out of its MoE blocks, as raw f32 or i32.
//
//     llama_blocks MODEL TOKENS FOLDER
//
// FOLDER gets the model's logits, and for each layer N with experts:
//     input-N                            what the router multiplies
//     output-N                           the last sum that depends on nothing but the block's input and weights
//     experts-N, ids-N, weights-N, sum-N the routed experts' input, choice, weights and weighted sum
// Architectures name their nodes differently or not at all, so these are told by their place in the graph.
#include <ggml-backend.h>
#include <llama.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>
#include <vector>

namespace {

const ggml_tensor* without_reshapes(const ggml_tensor* node) {
    while (node->op == GGML_OP_RESHAPE) node = node->src[0];
    return node;
}

bool multiplies_by(const ggml_tensor* node, const char* name) {
    return (node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID) &&
           std::string_view(node->src[0]->name).find(name) != std::string_view::npos;
}

// The experts' weighted results, or a view of one slot of them.
bool is_weighted(const ggml_tensor* node) { return std::string_view(node->name).starts_with("ffn_moe_weighted-"); }

class Observer {
public:
    explicit Observer(std::filesystem::path folder) : folder_(std::move(folder)) {}

    void see(const ggml_tensor* node) {
        if (multiplies_by(node, ".ffn_gate_inp.")) {
            enter_block(node);
            save(node->src[1], "input");
        } else if (multiplies_by(node, "up_exps.")) {
            enter_block(node);
            save(node->src[1], "experts");
            save(node->src[2], "ids");
        }
        if (node->op == GGML_OP_MUL && is_weighted(node)) save(node->src[1], "weights");
        if (node->op == GGML_OP_ADD && is_weighted(node->src[1])) save(node, "sum");
        if (ends_block(node)) save(node, "output");
    }

private:
    // What a node is made of: weights and the block's input, products of those, or the routed experts' too.
    enum Origin : uint8_t { kInput, kProduct, kRouted, kOutside };

    void enter_block(const ggml_tensor* product) {
        const int layer = std::stoi(product->src[0]->name + std::size("blk"));
        if (layer != layer_) inputs_.clear();
        layer_ = layer;
        inputs_.push_back(without_reshapes(product->src[1]));
        origins_.clear();
    }

    Origin origin(const ggml_tensor* node) {
        if (node == nullptr || std::ranges::count(inputs_, node) != 0) return kInput;
        if (node->op == GGML_OP_NONE)
            return std::string_view(node->name).starts_with("blk.") || node->type == GGML_TYPE_I32 ? kInput : kOutside;
        if (node->op == GGML_OP_NORM || node->op == GGML_OP_RMS_NORM) return kOutside;
        if (const auto known = origins_.find(node); known != origins_.end()) return known->second;
        origins_[node] = kOutside;  // a copy is its own source
        Origin result = node->op == GGML_OP_MUL_MAT_ID ? kRouted : node->op == GGML_OP_MUL_MAT ? kProduct : kInput;
        for (const ggml_tensor* source : node->src) result = std::max(result, origin(source));
        return origins_[node] = result;
    }

    bool ends_block(const ggml_tensor* node) {
        if (origin(node) != kRouted) return false;
        // Neither a residual, nor the scale that comes with one.
        if (node->op == GGML_OP_ADD) return origin(node->src[0]) != kInput && origin(node->src[1]) != kInput;
        if (node->op == GGML_OP_SCALE) return std::string_view(node->name).starts_with("ffn_");
        return node->op == GGML_OP_MUL_MAT;
    }

    void save(const ggml_tensor* tensor, const std::string& name) const {
        std::ofstream file(folder_ / (name + "-" + std::to_string(layer_)), std::ios::binary);
        std::vector<char> bytes(ggml_nbytes(tensor));
        ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
        for (int64_t row = 0; row < ggml_nrows(tensor); ++row) {
            file.write(&bytes[row % tensor->ne[1] * tensor->nb[1] + row / tensor->ne[1] * tensor->nb[2]],
                       tensor->ne[0] * 4);
        }
    }

    std::filesystem::path folder_;
    int layer_ = -1;
    std::vector<const ggml_tensor*> inputs_;
    std::map<const ggml_tensor*, Origin> origins_;
};

bool observe(ggml_tensor* node, bool asking, void* observer) {
    if (!asking) static_cast<Observer*>(observer)->see(node);
    return true;
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 4) {
        std::fputs("usage: llama_blocks MODEL TOKENS FOLDER\n", stderr);
        return 2;
    }
    const int tokens = std::stoi(argv[2]);
    const std::filesystem::path folder = argv[3];
    Observer observer(folder);

    llama_backend_init();
    llama_model_params model_params = llama_model_default_params();
    model_params.n_gpu_layers = 0;
    llama_model* model = llama_model_load_from_file(argv[1], model_params);
    if (model == nullptr) return 1;
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = 256;
    params.n_threads = params.n_threads_batch = 1;
    params.type_k = params.type_v = GGML_TYPE_F32;
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.cb_eval = observe;
    params.cb_eval_user_data = &observer;
    llama_context* context = llama_init_from_model(model, params);
    if (context == nullptr) return 1;

    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    llama_batch batch = llama_batch_init(tokens, 0, 1);
    batch.n_tokens = tokens;
    for (int i = 0; i < tokens; ++i) {
        batch.token[i] = (3 + 37 * i) % vocabulary;
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;  // or the last layer would compute only the last token
    }
    const int status = llama_decode(context, batch);
    if (const float* logits = status == 0 ? llama_get_logits(context) : nullptr) {
        std::ofstream(folder / "logits", std::ios::binary)
            .write(reinterpret_cast<const char*>(logits), int64_t{tokens} * vocabulary * 4);
    }
    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return status == 0 ? 0 : 1;
}
