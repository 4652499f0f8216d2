#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <exception>
#include <new>

#include "moeblas/core.h"
#include "options.hpp"
#include "shapes.hpp"
#include "text.hpp"

namespace moeblas::cli {
namespace {

constexpr int kFailure = 1;
constexpr int kBadUsage = 2;
constexpr const char* kHowToChat =
    ". This command runs one MoE layer on saved hidden states. To chat, use `moeblas exec llama-cli -m MODEL.gguf`";

struct CommandLine {
    CLI::App app{"Quantized matrix products and mixture-of-experts layers, on the CPU and on GPUs.", "moeblas"};
    DeviceOptions on;
    InspectOptions inspect;
    RunOptions run;
    GemmOptions gemm;
    BenchOptions bench;
    CheckOptions check;
    CompareOptions compare;

    CLI::App& add_command(const char* name, const char* description) {
        CLI::App& command = *app.add_subcommand(name, description);
        const char* group = "Device";
        command.add_option("--device", on.name, "cpu, cuda, vulkan or opencl; a GPU may be numbered, as in cuda:1")
            ->capture_default_str()
            ->group(group);
        command.add_option("--threads", on.threads, "Host threads (default: one for each usable processor)")
            ->check(CLI::Range(0, 4096).description(""))
            ->group(group);
        command.add_option("--activations", on.activations, "auto is the fastest mode within the error bars")
            ->check(CLI::IsMember({"auto", "f32", "fp8", "int8", "bf16"}))
            ->capture_default_str()
            ->group(group);
        return command;
    }

    // A command that loads weights.
    CLI::App& add_computation(const char* name, const char* description) {
        CLI::App& command = add_command(name, description);
        command.add_flag("--borrow", on.borrow, "CPU only: use weights where they lie, unpacked")->group("Device");
        command
            .add_flag("--batch-dependent", on.batch_dependent, "Let a token's rounding depend on its batch, for speed")
            ->group("Device");
        return command;
    }
};

constexpr const char* kModelHelp = "A GGUF model or any part of a split one, or a folder of safetensors";

CLI::Option* add_quantize(CLI::App& command, std::string& type) {
    return command
        .add_option("--quantize", type,
                    "Quantize float experts as they load: q1_0, q2_0, q4_0, q8_0,\nq4_k, q6_k, mxfp4, int4_g32, "
                    "int4_g128 or fp8")
        ->type_name("TYPE");
}

void add_inspect(CommandLine& line) {
    CLI::App& command =
        line.add_command("inspect", "Show a model's layers, shapes, types and router, and what can run");
    command.add_option("FILE", line.inspect.file, kModelHelp)->required();
    command.add_flag("--tensors", line.inspect.tensors, "List every tensor too");
    command.callback([&] { inspect(line.inspect, line.on); });
}

void add_run(CommandLine& line) {
    CLI::App& command = line.add_computation("run", "Run one layer's MoE block");
    RunOptions& run = line.run;
    command.add_option("FILE", run.file, kModelHelp)->required();
    command.add_option("--layer", run.layer, "The layer, counted from 0")->required();
    command.add_option("--input", run.input, ".npy of normalized hidden states, [..., H]")->required();
    command.add_option("--output", run.output, ".npy for the block's output, without the residual")->required();
    add_quantize(command, run.quantize);
    auto* ids = command.add_option("--ids", run.ids, ".npy of expert ids, [..., R], in the router's place");
    auto* weights = command.add_option("--weights", run.weights, ".npy of their weights, [..., R], used as they are");
    ids->needs(weights);
    weights->needs(ids);
    command.add_option("--token-ids", run.token_ids, ".npy of the tokens' ids, [...], for a layer that routes by them")
        ->excludes(ids);
    command.callback([&] { run_layer(run, line.on); });
}

void add_gemm(CommandLine& line) {
    CLI::App& command = line.add_computation("gemm", "Multiply by one tensor: y = x * transpose(tensor)");
    GemmOptions& gemm = line.gemm;
    command.add_option("FILE", gemm.file, kModelHelp)->required();
    command.add_option("--tensor", gemm.tensor, "The name of a tensor, [N, K]")->required();
    command.add_option("--expert", gemm.expert, "Which matrix of a tensor [E, N, K]");
    command.add_option("--input", gemm.input, ".npy of [..., K]")->required();
    command.add_option("--output", gemm.output, ".npy for [..., N]")->required();
    command.callback([&] { run_gemm(gemm, line.on); });
}

void add_bench(CommandLine& line) {
    CLI::App& command = line.add_computation("bench", "Time a layer, and compare it with the device's limits");
    BenchOptions& options = line.bench;
    const auto add_list = [&](const char* name, std::vector<std::string>& list, const std::string& description) {
        return command.add_option(name, list, description)->delimiter(',')->allow_extra_args(false)->type_name("LIST");
    };
    auto* file = command.add_option("FILE", options.file, kModelHelp);
    command.add_option("--layer", options.layer, "The layer of FILE (default: the first that can run)")->needs(file);
    add_quantize(command, options.quantize)->needs(file);
    std::string names;
    for (const auto& [name, sizes] : kNamedShapes) names.append(name).append(", ");
    auto* shape = add_list("--shape", options.shapes, names + "\nor sizes: E/R/H/I for a layer, N/K for one product");
    auto* type = add_list("--type", options.types, "Weight types for --shape, such as q4_0,q4_k");
    auto* operation = add_list("--op", options.operations,
                               "For --shape, in the place of --type: operations on weights in place.\n"
                               "gemm_nt, gemm_nn, gemm_tt, gemm_tn, grouped, gate_only, gate_up, down");
    shape->excludes(file);
    type->needs(shape);
    operation->needs(shape)->excludes(type);
    add_list("--tokens", options.tokens, "Counts and ranges, such as 1-16,64 (default: 1,8,64,512)");
    auto* routing = add_list("--routing", options.routings, "uniform (the default) or skewed");
    routing->check(CLI::IsMember({"uniform", "skewed"}).description(""));
    auto* router =
        command.add_flag("--router", options.router, "Time the whole layer: its router and shared expert too");
    router->excludes(routing)->excludes(operation);
    command.add_option("--router-type", options.router_type, "The weight type of a --shape's router (default: f32)")
        ->needs(router)
        ->needs(shape)
        ->type_name("TYPE");
    command.add_option("--shared", options.shared_width, "Give a --shape a shared expert of this width")
        ->needs(router)
        ->needs(shape)
        ->check(CLI::Range(1, int{MOEBLAS_MAX_WIDTH}).description(""));
    command.add_option("--seconds", options.seconds, "Time to spend on each row (default: 0.5; on a GPU, 0.03)")
        ->check(CLI::Range(0.0, 3600.0).description(""));
    command.add_flag("--json", options.json, "Print only a JSON list");
    command.callback([&] {
        if (options.file.empty() && options.shapes.empty()) throw CLI::RequiredError("FILE, or --shape with --type,");
        if (options.file.empty() && options.types.empty() && options.operations.empty())
            throw CLI::RequiresError("--shape", "--type or --op");
        bench(options, line.on);
    });
}

void add_check(CommandLine& line) {
    CLI::App& command = line.add_computation("check", "Compare this device with the f64 reference");
    auto* file =
        command.add_option("FILE", line.check.file, "A model to check (default: random weights of every type)");
    command.add_option("--layer", line.check.layer, "Only this layer of FILE")->needs(file);
    add_quantize(command, line.check.quantize)->needs(file);
    command.callback([&] { check_device(line.check, line.on); });
}

// The words after the program's name are its own, so run_command_line takes them before they can be parsed.
void add_exec(CommandLine& line) {
    CLI::App& command = *line.app.add_subcommand("exec", "Start a llama.cpp program with the plug-in");
    auto* program = command.add_option("PROGRAM")->description("Such as llama-server, and then its own arguments");
    program->required();
    command.callback([program] { exec_with_plugin(program->results()); });
}

void add_compare(CommandLine& line) {
    CLI::App& command = *line.app.add_subcommand("compare", "Run llama-bench without and with the plug-in, in turn");
    CompareOptions& options = line.compare;
    command.add_option("FILE", options.file, "A GGUF model")
        ->required()
        ->check(CLI::Validator(CLI::ExistingFile).description(""));
    command.add_option("ARGUMENTS", options.arguments, "For llama-bench, after --, such as -- -t 8 -p 512");
    command.add_option("--llama-bench", options.llama_bench, "The program")->capture_default_str();
    command.add_option("--rounds", options.rounds, "How often to run it each way")
        ->check(CLI::Range(1, 1000).description(""))
        ->capture_default_str();
    command.callback([&] { compare_with_llama_cpp(options); });
}

int run_command_line(int argc, char** argv) {
    const std::vector<std::string> words(argv, argv + argc);
    if (argc > 2 && words[1] == "exec") {
        const auto program = words.begin() + (words[2] == "--" ? 3 : 2);
        if (program != words.end() && !program->starts_with('-')) exec_with_plugin({program, words.end()});
    }
    CommandLine line;
    CLI::App& app = line.app;
    app.set_version_flag("--version", moeblas_version());
    app.require_subcommand(0, 1);
    line.add_command("devices", "List the devices").callback([&] { list_devices(line.on); });
    add_inspect(line);
    add_run(line);
    add_gemm(line);
    add_bench(line);
    add_check(line);
    add_exec(line);
    add_compare(line);
    try {
        app.parse(argc, argv);
    } catch (const CLI::Success& request) {
        return app.exit(request);
    } catch (const CLI::ParseError& error) {
        const std::string command = app.get_subcommands().empty() ? "" : app.get_subcommands()[0]->get_name() + " ";
        // In other tools, `run MODEL` starts a chat.
        const bool wants_chat = command == "run " && line.run.input.empty() && line.run.output.empty();
        complain(fmt::format("{} (see `moeblas {}--help`){}", error.what(), command, wants_chat ? kHowToChat : ""));
        return kBadUsage;
    }
    if (app.get_subcommands().empty()) {
        fmt::print(stderr, "{}", app.help());
        return kBadUsage;
    }
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) fail("cannot write to standard output");
    return 0;
}

}  // namespace
}  // namespace moeblas::cli

int main(int argc, char** argv) {
    // A limit on file size then fails the write, and the partial file is removed.
    std::signal(SIGXFSZ, SIG_IGN);
    try {
        return moeblas::cli::run_command_line(argc, argv);
    } catch (const std::bad_alloc&) {
        moeblas::cli::complain("out of memory");
    } catch (const std::exception& error) {
        moeblas::cli::complain(error.what());
    }
    return moeblas::cli::kFailure;
}
