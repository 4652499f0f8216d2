// Runs a model in llama.cpp, and saves what goes into and comes out of its MoE blocks as raw f32.
//
//     llama_blocks MODEL TOKENS FOLDER
//
// FOLDER gets input-N for each layer N with a router, and the first node of each name that starts with "ffn_".
#include <ggml-backend.h>
#include <llama.h>

#include <cstdio>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

namespace {

void save(const ggml_tensor* tensor, const std::filesystem::path& path) {
    if (tensor->type != GGML_TYPE_F32 || !ggml_is_contiguous(tensor) || std::filesystem::exists(path)) return;
    std::vector<char> bytes(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, bytes.data(), 0, bytes.size());
    std::ofstream(path, std::ios::binary).write(bytes.data(), std::ssize(bytes));
}

bool observe(ggml_tensor* node, bool asking, void* data) {
    const std::string name = node->name;
    if (asking) return name.starts_with("ffn_");
    const auto& folder = *static_cast<const std::filesystem::path*>(data);
    save(node, folder / name);
    // Architectures name the block's input differently, but it is always what the router multiplies.
    if (name.starts_with("ffn_moe_logits-")) save(node->src[1], folder / ("input" + name.substr(name.find('-'))));
    return true;
}

}  // namespace

int main(int argc, char** argv) {
    if (argc != 4) {
        std::fputs("usage: llama_blocks MODEL TOKENS FOLDER\n", stderr);
        return 2;
    }
    const int tokens = std::stoi(argv[2]);
    std::filesystem::path folder = argv[3];

    llama_backend_init();
    llama_model_params model_params = llama_model_default_params();
    model_params.n_gpu_layers = 0;
    llama_model* model = llama_model_load_from_file(argv[1], model_params);
    if (model == nullptr) return 1;
    llama_context_params params = llama_context_default_params();
    params.n_ctx = params.n_batch = params.n_ubatch = 256;
    params.n_threads = params.n_threads_batch = 1;
    params.cb_eval = observe;
    params.cb_eval_user_data = &folder;
    llama_context* context = llama_init_from_model(model, params);
    if (context == nullptr) return 1;

    llama_batch batch = llama_batch_init(tokens, 0, 1);
    batch.n_tokens = tokens;
    for (int i = 0; i < tokens; ++i) {
        batch.token[i] = (3 + 37 * i) % llama_vocab_n_tokens(llama_model_get_vocab(model));
        batch.pos[i] = i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = 1;  // or the last layer would compute only the last token
    }
    const int status = llama_decode(context, batch);
    llama_batch_free(batch);
    llama_free(context);
    llama_model_free(model);
    return status == 0 ? 0 : 1;
}
