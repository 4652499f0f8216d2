// The benchmark's results, printed as they come: a table, or a JSON list.
#pragma once

#include <cstdint>
#include <string>

#include "floors.hpp"
#include "timing.hpp"

namespace moeblas::cli {

struct BenchRow {
    std::string shape, type, routing;
    int64_t tokens;
    Timing timing;
};

class BenchReport {
public:
    BenchReport(const Target& target, bool json) : target_(target), floors_(target), json_(json) {}
    BenchReport(const BenchReport&) = delete;
    BenchReport& operator=(const BenchReport&) = delete;
    // Closes the list, so that the rows before a failure can still be read.
    ~BenchReport();

    void add(const BenchRow& row);

private:
    void add_to_table(const BenchRow& row, const Floor& floor);
    void add_to_list(const BenchRow& row, const Floor& floor) const;

    const Target& target_;
    Floors floors_;
    bool json_;
    int64_t rows_ = 0;
    std::string ceilings_line_, heading_;
};

}  // namespace moeblas::cli
