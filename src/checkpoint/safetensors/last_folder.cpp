#include "checkpoint/safetensors/last_folder.hpp"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <utility>

#include "checkpoint/safetensors/reader.hpp"

namespace moeblas::impl::safetensors {
namespace {

// Some file systems count time in steps this long, so a newer file could change again and keep its stamp.
constexpr std::chrono::seconds kSettlingTime{2};

class KeptFolder {
public:
    explicit KeptFolder(std::string path) : path_(std::move(path)) {
        const auto start = std::chrono::system_clock::now();
        // The folder's own stamp tells of files that come and go.
        watch(path_);
        watch(folder_of(path_));
        read(path_, model_);
        for (const std::string& file : model_.side_files) watch(file);
        for (const MappedFile& file : model_.files) {
            watch(file.path());
            shards_.push_back({file.path(), reinterpret_cast<uintptr_t>(file.bytes().data()), file.bytes().size()});
        }
        settled_ = std::ranges::all_of(
            stamps_, [&](const auto& file) { return file.second && file.second->changed < start - kSettlingTime; });
    }

    const Model& model() const { return model_; }
    bool is_worth_keeping() const { return settled_; }

    // False if it is another folder, or no longer what was read.
    bool enter(const std::string& path) {
        if (path != path_) return false;
        std::deque<MappedFile> files;
        try {
            for (size_t shard = 0; users_ == 0 && shard < shards_.size(); ++shard)
                files.emplace_back(shards_[shard].path);
        } catch (const Error&) {
            return false;
        }
        // After mapping, so that a shard cannot be swapped between the two.
        if (std::ranges::any_of(stamps_, [](const auto& file) { return stamp_of(file.first) != file.second; }))
            return false;
        if (users_++ == 0) move_tensors_to(files);
        return true;
    }

    void leave() {
        if (--users_ == 0) model_.files.clear();
    }

private:
    struct Shard {
        std::string path;
        uintptr_t address;  // where it was last mapped
        size_t bytes;
    };

    void watch(const std::string& path) { stamps_.emplace_back(path, stamp_of(path)); }

    void move_tensors_to(std::deque<MappedFile>& files) {
        auto tensor = model_.tensors.begin();
        for (size_t index = 0; index < shards_.size(); ++index) {
            Shard& shard = shards_[index];
            const char* mapped = files[index].bytes().data();
            for (; tensor != model_.tensors.end(); ++tensor) {
                const uintptr_t offset = reinterpret_cast<uintptr_t>(tensor->bytes.data()) - shard.address;
                if (offset > shard.bytes) break;
                tensor->bytes = {mapped + offset, tensor->bytes.size()};
            }
            shard.address = reinterpret_cast<uintptr_t>(mapped);
        }
        model_.files.swap(files);
    }

    std::string path_;
    Model model_;
    std::vector<std::pair<std::string, std::optional<FileStamp>>> stamps_;
    std::vector<Shard> shards_;
    bool settled_ = false;
    int64_t users_ = 1;
};

struct LastFolder {
    std::mutex mutex;  // also for every folder's enter and leave
    std::shared_ptr<KeptFolder> folder;
};

// Never destroyed, since other threads may still close a model when the program exits.
LastFolder& last_folder() {
    static auto& last = *new LastFolder;
    return last;
}

}  // namespace

std::shared_ptr<const Model> open_folder(const std::string& path) {
    LastFolder& last = last_folder();
    std::shared_ptr<KeptFolder> folder;
    std::shared_ptr<KeptFolder> replaced;  // freed outside the lock
    if (const std::scoped_lock lock(last.mutex); last.folder && last.folder->enter(path)) folder = last.folder;
    if (!folder) {
        folder = std::make_shared<KeptFolder>(path);
        const std::scoped_lock lock(last.mutex);
        if (folder->is_worth_keeping()) replaced = std::exchange(last.folder, folder);
    }
    return {&folder->model(), [folder](const Model* /*model*/) {
                const std::scoped_lock lock(last_folder().mutex);
                folder->leave();
            }};
}

}  // namespace moeblas::impl::safetensors
