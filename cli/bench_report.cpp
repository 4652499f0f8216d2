#include "bench_report.hpp"

#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "text.hpp"

namespace moeblas::cli {
namespace {

double microseconds(double seconds) { return std::round(seconds * 1e9) / 1e3; }

}  // namespace

BenchReport::~BenchReport() {
    if (json_ && rows_ > 0) std::puts("]");
}

void BenchReport::add(const BenchRow& row) {
    const Floor floor = floors_.under(row.timing);
    if (json_) {
        add_to_list(row, floor);
    } else {
        add_to_table(row, floor);
    }
    ++rows_;
}

void BenchReport::add_to_table(const BenchRow& row, const Floor& floor) {
    if (rows_ == 0) print_line(target_.describe());
    std::string heading =
        fmt::format("{}, {}, {} activations", printable(row.shape), row.type, target_.options.activations);
    if (row.routing == "router") heading += ", with its router";
    if (row.routing != "none" && row.routing != "router") heading += fmt::format(", {} routing", row.routing);
    if (target_.options.borrow) heading += ", borrowed weights";
    if (heading != heading_) {
        heading_ = heading;
        const std::string ceilings =
            fmt::format("Ceilings: {:.1f} GB/s from memory, {:.0f} GOP/s", floor.ceilings.bytes_per_second / 1e9,
                        floor.ceilings.operations_per_second / 1e9);
        if (ceilings != ceilings_line_) print_line(ceilings_line_ = ceilings);
        print_line(fmt::format("\n{}\n{:>8}{:>13}{:>10}{:>11}{:>13}{:>10}{:>10}", heading, "tokens", "time (us)",
                               "GB/s", "GOP/s", "floor (us)", "of floor", "error"));
    }
    const Timing& timing = row.timing;
    const double seconds = timing.median_seconds;
    const std::string share = floor.busy ? "?" : fmt::format("{:.0f}%", 100 * floor.seconds / seconds);
    print_line(fmt::format("{:>8}{:>13.1f}{:>10.1f}{:>11.0f}{:>13.1f}{:>10}{:>10.1e}{}{}", row.tokens, seconds * 1e6,
                           timing.bytes / seconds / 1e9, timing.operations / seconds / 1e9, floor.seconds * 1e6, share,
                           timing.error, timing.cold ? "" : "  (weights in cache)",
                           floor.busy ? "  (machine too busy to tell)" : ""));
}

void BenchReport::add_to_list(const BenchRow& row, const Floor& floor) const {
    const Timing& timing = row.timing;
    const nlohmann::ordered_json object = {
        {"shape", row.shape},
        {"type", row.type},
        {"device", target_.options.name},
        {"tokens", row.tokens},
        {"routing", row.routing},
        {"activations", target_.options.activations},
        {"median_us", microseconds(timing.median_seconds)},
        {"min_us", microseconds(timing.least_seconds)},
        {"floor_us", microseconds(floor.seconds)},
        {"bytes", std::llround(timing.bytes)},
        {"operations", std::llround(timing.operations)},
        {"error", timing.error},
        {"runs", timing.runs},
        {"chain", timing.chain},
        {"cold", timing.cold},
        {"busy", floor.busy},
        {"borrow", target_.options.borrow},
        {"threads", target_.info.threads},
        {"description", target_.info.description},
        {"kernels", target_.info.kernels},
        {"plan", timing.kernels},
        {"ceiling_bytes_per_second", std::llround(floor.ceilings.bytes_per_second)},
        {"ceiling_operations_per_second", std::llround(floor.ceilings.operations_per_second)},
    };
    const std::string text = object.dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
    print_line((rows_ == 0 ? "[" : ",") + text);
}

}  // namespace moeblas::cli
