#include "hub/lfs.h"

#include <aws/checksums/checksums.h>
#include <aws/checksums/crc.h>
#include <aws/common/allocator.h>
#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <semaphore>
#include <set>
#include <sstream>

#include "base/crash_point.h"
#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"
#include "base/threads.h"

// A SHA-256 takes a file in order, and parts leave in any order. So the pass that hashes a file
// also takes its CRC, as does each part while it is sent. CRCs can be joined, and the file is
// completed only if the two agree.

namespace quarry {
namespace {

using nlohmann::json;

constexpr size_t kFilesAtOnce = 4;
constexpr int kStreams = 8;
constexpr uint64_t kDoubtfulBytes = 50'000'000'000;
constexpr const char* kLfsType = "application/vnd.git-lfs+json";

uint64_t Crc(std::string_view bytes, uint64_t so_far) {
  static std::once_flag once;
  std::call_once(once, [] { aws_checksums_library_init(aws_default_allocator()); });
  return aws_checksums_crc64nvme_ex(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(),
                                    so_far);
}

HttpRequest PostLfs(std::string url, const json& body) {
  HttpRequest request = PostJson(std::move(url), body);
  request.content_type = request.accept = kLfsType;
  return request;
}

// Where the Hub has a file sent: whole, or in parts.
struct Grant {
  explicit Grant(const json& upload, uint64_t size) : href(Text(upload, "/href")) {
    const json& table = Field(upload, "/header");
    if (!table.contains("chunk_size")) return;
    const json& chunk = table["chunk_size"];
    part_bytes = chunk.is_string() ? std::stoull(chunk.get<std::string>()) : chunk.get<uint64_t>();
    std::map<uint64_t, std::string> by_number;
    for (const auto& [key, url] : table.items()) {
      if (key.find_first_not_of("0123456789") == key.npos) by_number[std::stoull(key)] = url;
    }
    for (const auto& [number, url] : by_number) part_urls.push_back(url);
    if (part_bytes == 0 || part_urls.size() != (size - 1) / part_bytes + 1) {
      throw NetworkError("the Hub offered a wrong number of parts for an upload");
    }
  }

  std::string href;
  uint64_t part_bytes = 0;
  std::vector<std::string> part_urls;
};

struct Part {
  // Empty until it is sent.
  std::string etag;
  uint64_t crc = 0;
};

// An upload in parts, on disk: a line with the Hub's offer, and one for each part that was sent. A
// line that a crash cut short is passed over.
class Notes {
 public:
  // Keeps the offer of an earlier try, as parts belong to the offer that they were sent under.
  Notes(const fs::path& path, json offer) : file_(path, O_RDWR | O_CREAT | O_APPEND, 0600) {
    std::istringstream text(file_.ReadString(0, file_.size()));
    for (std::string line; std::getline(text, line);) {
      const json note = json::parse(line, nullptr, false);
      if (note.contains("href")) {
        offer_ = note;
        parts_.clear();
      } else if (note.contains("etag")) {
        parts_[note.at("part")] = {note.at("etag"), note.at("crc")};
      }
    }
    if (!offer_.is_null()) return;
    offer_ = std::move(offer);
    parts_.clear();
    Append(offer_);
  }

  const json& offer() const { return offer_; }
  // As they were at the start.
  Part Sent(size_t index) const { return parts_.contains(index) ? parts_.at(index) : Part(); }
  void Add(size_t index, const Part& part) const {
    Append({{"part", index}, {"etag", part.etag}, {"crc", part.crc}});
  }

 private:
  void Append(const json& note) const {
    const std::string line = "\n" + Dump(note);
    file_.Write(file_.size(), std::as_bytes(std::span(line)));
  }

  File file_;
  json offer_;
  std::map<size_t, Part> parts_;
};

// What the uploads of all files share.
struct Shared {
  HubApi hub;
  std::string branch;
  fs::path state;
  std::counting_semaphore<kStreams> streams{kStreams};
  // Bytes.
  std::atomic<uint64_t> done = 0;
  // Of the first file that failed, which stops the others.
  std::exception_ptr failure;
  std::set<std::string> begun;
  std::mutex mutex;
};

class FileUpload {
 public:
  FileUpload(Shared& shared, UploadFile& file) : shared_(shared), hub_(shared.hub), file_(file) {}
  FileUpload(const FileUpload&) = delete;
  ~FileUpload() { abandoned_ = true; }

  void Run() {
    if (file_.sha256.empty()) {
      StartHashing();
      if (file_.check) file_.check();
      file_.sha256 = sums_.get().sha256;
    }
    if (IsFirstOfItsContent()) {
      hub_.Retry([&] { Attempt(); });
      CrashPoint("hub.file_sent");
      fs::remove(NotesPath());
    }
    Count(file_.size - counted_);
  }

 private:
  struct Sums {
    std::string sha256;
    uint64_t crc = 0;
  };

  bool IsFirstOfItsContent() {
    const std::scoped_lock lock(shared_.mutex);
    return shared_.begun.insert(file_.sha256).second;
  }

  fs::path NotesPath() const {
    return shared_.state / Hasher().Update(hub_.SiteUrl("/" + file_.sha256)).Finish();
  }

  void Count(uint64_t bytes) {
    counted_ += bytes;
    shared_.done += bytes;
  }

  void StartHashing() {
    if (sums_.valid()) return;
    sums_ = std::async(std::launch::async, [this] {
      Hasher hasher;
      uint64_t crc = 0;
      for (uint64_t offset = 0; offset < file_.size && !abandoned_;) {
        hub_.tick();
        const std::string bytes = ReadSome(file_, offset);
        hasher.Update(bytes);
        crc = Crc(bytes, crc);
        offset += bytes.size();
      }
      return Sums{hasher.Finish(), crc};
    });
  }

  void CheckSent(uint64_t crc) const {
    const Sums& sums = sums_.get();
    if (sums.sha256 == file_.sha256 && sums.crc == crc) return;
    fs::remove(NotesPath());
    throw FileChanged(file_);
  }

  // Starts by asking the Hub, so that a file whose last answer was lost is not sent again.
  void Attempt() {
    shared_.done -= counted_.exchange(0);
    const json actions = Ask();
    if (!actions.contains("upload")) return;
    StartHashing();
    if (const Grant grant(actions["upload"], file_.size); grant.part_urls.empty()) {
      Accept(Put(Own(grant.href), 0, file_.size).first);
    } else {
      SendParts(actions["upload"]);
    }
    if (!actions.contains("verify")) return;
    const HttpResponse verified = hub_.Send(PostJson(Own(Text(actions, "/verify/href")), Object()));
    if (verified.status == 404) throw PassingFault(file_.path + " did not reach the Hub's storage");
    hub_.Check(verified);
  }

  json Object() const { return {{"oid", file_.sha256}, {"size", file_.size}}; }

  // A mirror passes on the public Hub's own addresses.
  std::string Own(const std::string& href) const {
    constexpr std::string_view kPublic = "https://huggingface.co/";
    return href.starts_with(kPublic) ? hub_.repository.endpoint() + href.substr(kPublic.size() - 1)
                                     : href;
  }

  // What is left to do for the file; nothing if it is stored.
  json Ask() const {
    json body = {{"operation", "upload"},
                 {"transfers", json::array({"basic", "multipart"})},
                 {"hash_algo", "sha256"},
                 {"objects", json::array({Object()})}};
    if (!shared_.branch.empty()) body["ref"] = {{"name", shared_.branch}};
    const HttpResponse response =
        hub_.Try(PostLfs(hub_.SiteUrl(".git/info/lfs/objects/batch"), body));
    if (!response.ok() && response.status != 401 && response.status != 403) {
      Refuse(hub_.Describe(response));
    }
    const json answer = hub_.Parse(response);
    for (const json& object : Field(answer, "/objects")) {
      if (Text(object, "/oid") != file_.sha256) continue;
      const json& error = Field(object, "/error");
      if (error.is_null()) return Field(object, "/actions");
      const std::string words = hub_.Scrub(Text(error, "/message"));
      if (const int code = error.value("code", 0); code == 429 || code >= 500)
        throw PassingFault(words);
      Refuse(words);
    }
    throw PassingFault("the Hub said nothing of " + file_.path);
  }

  [[noreturn]] void Refuse(const std::string& words) const {
    throw InputError("the Hub refuses {} ({}) for {}: {}{}", file_.path, FormatBytes(file_.size),
                     hub_.repository.id(), words,
                     file_.size < kDoubtfulBytes
                         ? ""
                         : "; it may take no file of 50 GB or more over "
                           "LFS, so choose a format that is cut into shards, or fewer bits");
  }

  // Storage refuses a URL that has expired, or whose upload it has dropped. Only a new offer helps.
  void Accept(const HttpResponse& response) const {
    if (response.ok()) return;
    fs::remove(NotesPath());
    const std::string words = hub_.Describe(response);
    if (response.status == 413 || response.status == 422 || words.ends_with("EntityTooLarge")) {
      Refuse(words);
    }
    throw PassingFault(std::format("storage refused {} ({})", file_.path, words));
  }

  // One try. Returns the answer and the CRC of what was sent.
  std::pair<HttpResponse, uint64_t> Put(const std::string& url, uint64_t first,
                                        uint64_t size) const {
    std::string piece;
    std::string_view left;
    uint64_t crc = 0;
    const auto source = [&](uint64_t offset, std::span<char> buffer) {
      if (offset == 0) crc = 0;
      if (offset == 0 || left.empty()) left = piece = ReadSome(file_, first + offset);
      const size_t count = left.copy(buffer.data(), buffer.size());
      crc = Crc(left.substr(0, count), crc);
      left.remove_prefix(count);
      // A file that is sent whole is stored with its last byte.
      if (offset + count == file_.size) CheckSent(crc);
      return count;
    };
    while (!shared_.streams.try_acquire_for(std::chrono::milliseconds(100))) hub_.tick();
    const std::unique_ptr<Shared, void (*)(Shared*)> stream(
        &shared_, [](Shared* shared) { shared->streams.release(); });
    HttpResponse response = hub_.TrySigned({.url = url,
                                            .method = "PUT",
                                            .source = source,
                                            .source_bytes = size,
                                            .repeatable = size < file_.size});
    return {std::move(response), crc};
  }

  void SendParts(const json& offer) {
    fs::create_directories(shared_.state);
    const Notes notes(NotesPath(), offer);
    const Grant grant(notes.offer(), file_.size);
    const auto size_of = [&](size_t i) {
      return std::min(grant.part_bytes, file_.size - i * grant.part_bytes);
    };
    std::vector<Part> parts(grant.part_urls.size());
    ForEachOnThreads(parts.size(), kStreams, [&](size_t i) {
      Part& part = parts[i] = notes.Sent(i);
      if (part.etag.empty()) {
        HttpResponse response;
        hub_.Retry([&] {
          std::tie(response, part.crc) = Put(grant.part_urls[i], i * grant.part_bytes, size_of(i));
          part.etag = response.Header("etag");
          if (response.ok() && part.etag.empty()) throw PassingFault("storage gave a part no ETag");
        });
        Accept(response);
        notes.Add(i, part);
        CrashPoint("hub.part_sent");
      }
      Count(size_of(i));
    });

    uint64_t crc = 0;
    json body = {{"oid", file_.sha256}};
    for (size_t i = 0; i < parts.size(); ++i) {
      crc = aws_checksums_crc64nvme_combine(crc, parts[i].crc, size_of(i));
      body["parts"].push_back({{"partNumber", i + 1}, {"etag", parts[i].etag}});
    }
    CheckSent(crc);
    Accept(hub_.TrySigned(PostLfs(Own(grant.href), body)));
  }

  Shared& shared_;
  const HubApi& hub_;
  UploadFile& file_;
  std::atomic<uint64_t> counted_ = 0;
  std::atomic<bool> abandoned_ = false;
  // Last, so that its thread ends before the rest goes.
  std::shared_future<Sums> sums_;
};

}  // namespace

std::string ReadSome(const UploadFile& file, uint64_t offset) {
  std::string bytes = file.read(offset);
  if (bytes.empty()) throw FileChanged(file);
  bytes.resize(std::min<uint64_t>(bytes.size(), file.size - offset));
  return bytes;
}

std::runtime_error FileChanged(const UploadFile& file) {
  return std::runtime_error(file.path + " does not match its digest, and was not published");
}

void StoreLargeFiles(const HubApi& hub, const std::string& branch,
                     const std::vector<UploadFile*>& files, const fs::path& state,
                     const std::function<void(double)>& progress) {
  double total = 0;
  for (const UploadFile* file : files) total += static_cast<double>(file->size);
  Shared shared{hub, branch, state};
  shared.hub.tick = [&] {
    {
      const std::scoped_lock lock(shared.mutex);
      if (shared.failure) throw std::runtime_error("another file failed");
    }
    progress(static_cast<double>(shared.done) / total);
  };
  ForEachOnThreads(files.size(), kFilesAtOnce, [&](size_t i) {
    try {
      shared.hub.tick();
      FileUpload(shared, *files[i]).Run();
    } catch (...) {
      const std::scoped_lock lock(shared.mutex);
      if (!shared.failure) shared.failure = std::current_exception();
    }
  });
  if (shared.failure) std::rethrow_exception(shared.failure);
}

}  // namespace quarry
