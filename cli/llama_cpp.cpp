// The commands that start llama.cpp's programs with the plug-in.
#include <dlfcn.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <memory>
#include <nlohmann/json.hpp>

#include "moeblas/core.h"
#include "options.hpp"
#include "text.hpp"

namespace moeblas::cli {
namespace {

using Command = std::vector<std::string>;
using Variables = std::vector<std::pair<const char*, std::string>>;

constexpr const char* kPluginFile = "libggml-moeblas.so";
constexpr const char* kBackendPath = "GGML_BACKEND_PATH";

std::filesystem::path beside_library(const char* name) {
    Dl_info library{};
    if (dladdr(moeblas_version(), &library) == 0) fail("cannot tell where the moeblas library is");
    std::filesystem::path file = std::filesystem::canonical(library.dli_fname).replace_filename(name);
    if (!exists(file)) fail("{} is missing: build moeblas with -DMOEBLAS_PLUGIN=ON", file.string());
    return file;
}

std::string with_entry(const char* list, const std::string& entry) {
    const char* before = std::getenv(list);
    return before != nullptr && *before != '\0' ? fmt::format("{}:{}", before, entry) : entry;
}

Variables variables_that_load_plugin() {
    const std::filesystem::path plugin = beside_library(kPluginFile);
    std::filesystem::path preload = beside_library("libggml-moeblas-preload.so");
    Variables variables = {{"MOEBLAS_GGML_PLUGIN", plugin}};
    // It holds one path, and the user may need it for another back end.
    if (std::getenv(kBackendPath) == nullptr) variables.emplace_back(kBackendPath, plugin);
    // A space would end an entry of LD_PRELOAD.
    if (preload.string().find(' ') != std::string::npos) {
        variables.emplace_back("LD_LIBRARY_PATH", with_entry("LD_LIBRARY_PATH", preload.parent_path()));
        preload = preload.filename();
    }
    variables.emplace_back("LD_PRELOAD", with_entry("LD_PRELOAD", preload));
    return variables;
}

// Replaces this process. If that fails, it returns the reason.
std::string become(Command command, const Variables& variables) {
    for (const auto& [name, value] : variables) setenv(name, value.c_str(), 1);
    std::vector<char*> words;
    for (std::string& word : command) words.push_back(word.data());
    words.push_back(nullptr);
    std::signal(SIGXFSZ, SIG_DFL);
    execvp(words[0], words.data());
    return fmt::format("cannot start {}: {}", command[0], std::strerror(errno));
}

// Returns the child's status as waitpid gives it.
int in_child(const auto& body) {
    const pid_t child = fork();
    if (child < 0) fail("cannot start a process: {}", std::strerror(errno));
    if (child == 0) _exit(body());
    int status = 0;
    while (waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    return status;
}

// The plug-in writes a byte to the socket that this returns. A process of its own waits for that, so that the program
// can keep this one's id, signals and exit status.
int start_watcher(const std::string& program) {
    constexpr int kPatienceSeconds = 10;
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) != 0) fail("cannot make a socket: {}", std::strerror(errno));
    in_child([&] {
        if (fork() != 0) return 0;
        for (const int unneeded : {ends[1], STDIN_FILENO, STDOUT_FILENO}) close(unneeded);
        pollfd news{.fd = ends[0], .events = POLLIN};
        char byte = 0;
        if (poll(&news, 1, kPatienceSeconds * 1000) == 0) {
            complain(fmt::format("{} has not loaded the plug-in after {} seconds", program, kPatienceSeconds));
        } else if (read(ends[0], &byte, 1) == 0) {
            complain(fmt::format("{} did not load the plug-in, which needs a shared ggml of a known version", program));
        }
        return 0;
    });
    close(ends[0]);
    return ends[1];
}

class Capture {
public:
    Capture() {
        if (!file_) fail("cannot make a temporary file: {}", std::strerror(errno));
    }
    void replace(int descriptor) const { dup2(fileno(file_.get()), descriptor); }
    std::string text() const {
        std::string all;
        std::rewind(file_.get());
        for (int c = 0; (c = std::fgetc(file_.get())) != EOF;) all += static_cast<char>(c);
        return all;
    }

private:
    std::unique_ptr<std::FILE, int (*)(std::FILE*)> file_{std::tmpfile(), std::fclose};
};

double median_of(std::vector<double> values) {
    std::ranges::sort(values);
    return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

// llama-bench's report on each of its tests.
nlohmann::json run_llama_bench(const Command& command, const Variables& variables) {
    const Capture output;
    const Capture log;
    const int status = in_child([&] {
        output.replace(STDOUT_FILENO);
        log.replace(STDERR_FILENO);
        std::fprintf(stderr, "moeblas: %s\n", become(command, variables).c_str());
        return 1;
    });
    const bool idle = !variables.empty() && log.text().find("moeblas: took") == std::string::npos;
    if (status != 0 || idle) {
        std::fputs(("\n" + log.text()).c_str(), stderr);
        if (status != 0) fail("{} failed", command[0]);
        fail("the plug-in did no work in {}", command[0]);
    }
    nlohmann::json tests = nlohmann::json::parse(output.text(), nullptr, false);
    if (!tests.is_array() || tests.empty()) fail("{} printed no list of tests", command[0]);
    return tests;
}

// "pp512", and then each setting that differs between tests of that size.
std::string test_name(const nlohmann::json& test, const nlohmann::json& all) {
    const int64_t prompt = test.at("n_prompt");
    const int64_t generated = test.at("n_gen");
    std::string name = generated == 0 ? fmt::format("pp{}", prompt)
                       : prompt == 0  ? fmt::format("tg{}", generated)
                                      : fmt::format("pp{}+tg{}", prompt, generated);
    for (const auto& field : test.items()) {
        const std::string& key = field.key();
        if (key == "test_time" || key.ends_with("_ns") || key.ends_with("_ts")) continue;
        const bool varies = std::any_of(all.begin(), all.end(), [&](const nlohmann::json& other) {
            return other.at("n_prompt") == prompt && other.at("n_gen") == generated && other.at(key) != field.value();
        });
        if (varies) name += fmt::format(" {}={}", key, field.value().dump());
    }
    return name;
}

}  // namespace

void exec_with_plugin(const Command& command) {
    Variables variables = variables_that_load_plugin();
    const int watcher = start_watcher(command[0]);
    struct stat status {};
    fstat(watcher, &status);
    variables.emplace_back("MOEBLAS_GGML_WATCHER", fmt::format("{}:{}", watcher, status.st_ino));
    const std::string reason = become(command, variables);
    send(watcher, "-", 1, MSG_NOSIGNAL);
    fail("{}", reason);
}

void compare_with_llama_cpp(const CompareOptions& options) {
    if (const char* path = std::getenv(kBackendPath); path != nullptr && std::string_view(path).ends_with(kPluginFile))
        unsetenv(kBackendPath);
    const Variables with_plugin = variables_that_load_plugin();
    Command command = {options.llama_bench, "-m", options.file};
    command.insert(command.end(), options.arguments.begin(), options.arguments.end());
    command.insert(command.end(), {"-o", "json"});

    struct Row {
        std::string name;
        std::vector<double> before, after, ratios;
    };
    std::vector<Row> rows;
    for (int round = 1; round <= options.rounds; ++round) {
        announce(fmt::format("Round {} of {}", round, options.rounds));
        const nlohmann::json before = run_llama_bench(command, {});
        const nlohmann::json after = run_llama_bench(command, with_plugin);
        rows.resize(before.size());
        for (size_t test = 0; test < rows.size(); ++test) {
            Row& row = rows[test];
            row.name = test_name(before[test], before);
            row.before.push_back(median_of(before[test].at("samples_ts")));
            row.after.push_back(median_of(after.at(test).at("samples_ts")));
            row.ratios.push_back(row.after.back() / row.before.back());
        }
    }
    print_line("| Test | llama.cpp, tokens/s | With the plug-in | Ratio | Range |\n| --- | --- | --- | --- | --- |");
    for (const Row& row : rows) {
        const auto [least, most] = std::ranges::minmax(row.ratios);
        print_line(fmt::format("| {} | {:.1f} | {:.1f} | {:.2f} | {:.2f} to {:.2f} |", row.name, median_of(row.before),
                               median_of(row.after), median_of(row.ratios), least, most));
    }
}

}  // namespace moeblas::cli
