#include "checkpoint/safetensors/json.hpp"

#include <nlohmann/json.hpp>
#include <vector>

#include "checkpoint/limits.hpp"
#include "checkpoint/wrong_file.hpp"
#include "os/files.hpp"

namespace moeblas::impl {
namespace {

using Json = nlohmann::json;

std::string quote_python_words(std::string_view text) {
    std::string result;
    result.reserve(text.size());
    size_t copied = 0;
    for (size_t at = 0; at < text.size(); ++at) {
        if (text[at] == '"') {
            for (++at; at < text.size() && text[at] != '"'; ++at) at += text[at] == '\\' ? 1 : 0;
        } else if (text[at] == 'N' || text[at] == 'I' || text[at] == '-') {
            for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
                if (!text.substr(at).starts_with(word)) continue;
                result.append(text.substr(copied, at - copied)).append(1, '"').append(word).append(1, '"');
                copied = at + word.size();
                at = copied - 1;
                break;
            }
        }
    }
    result.append(text.substr(copied));
    return result;
}

// The parser's SAX interface.
class SaxHandler {
public:
    SaxHandler(const std::string& path, const std::function<void(JsonKeys, const JsonValue&)>& visit)
        : path_(path), visit_(visit) {}

    bool null() { return pass_on(Keys::Null{}); }
    bool boolean(bool value) { return pass_on(value ? 1.0 : 0.0); }
    bool number_integer(int64_t value) { return pass_on(static_cast<double>(value)); }
    bool number_unsigned(uint64_t value) { return pass_on(static_cast<double>(value)); }
    bool number_float(double value, const std::string& /*text*/) { return pass_on(value); }
    bool string(const std::string& text) { return pass_on(std::string_view(text)); }
    bool binary(const Json::binary_t& /*bytes*/) { return null(); }
    bool start_object(size_t /*size*/) { return enter(Keys::Object{}); }
    bool start_array(size_t /*size*/) { return enter(Keys::List{}); }
    bool end_object() { return leave(); }
    bool end_array() { return leave(); }
    bool key(const std::string& name) {
        keys_.back() = name;
        return true;
    }
    [[noreturn]] bool parse_error(size_t /*place*/, const std::string& /*token*/, const Json::exception& error) const {
        const std::string_view what = error.what();
        refuse_file(path_, "is damaged: its JSON has an error: {:?}", what.substr(what.find("] ") + 2, 200));
    }

private:
    static constexpr int64_t kInObject = -1;

    bool pass_on(const JsonValue& value) {
        if (keys_.empty()) return true;
        if (counts_.back() != kInObject) keys_.back() = std::to_string(counts_.back()++);
        visit_(keys_, value);
        return true;
    }

    bool enter(const JsonValue& value) {
        if (keys_.size() == kMaxJsonDepth)
            refuse_file(path_, "is damaged: its JSON is nested more than {} deep", kMaxJsonDepth);
        pass_on(value);
        keys_.emplace_back();
        counts_.push_back(std::holds_alternative<Keys::List>(value) ? 0 : kInObject);
        return true;
    }

    bool leave() {
        keys_.pop_back();
        counts_.pop_back();
        return true;
    }

    const std::string& path_;
    const std::function<void(JsonKeys, const JsonValue&)>& visit_;
    std::vector<std::string> keys_;
    std::vector<int64_t> counts_;  // of each open array's values so far
};

}  // namespace

void read_json(const std::string& path, std::string_view text,
               const std::function<void(JsonKeys, const JsonValue&)>& visit) {
    if (text.size() > kMaxJsonBytes)
        refuse_file(path, "has {} bytes of JSON, and the limit is {}", text.size(), kMaxJsonBytes);
    const size_t start = text.find_first_not_of("\xef\xbb\xbf \t\r\n");
    if (start == std::string_view::npos || text[start] != '{')
        refuse_file(path, "is not a JSON object: {}", describe_stranger(text));
    SaxHandler handler(path, visit);
    Json::sax_parse(quote_python_words(text), &handler);
}

}  // namespace moeblas::impl
