#include "worker/stage_host.h"

#include <malloc.h>

#include <atomic>
#include <csignal>

#include "base/clock.h"
#include "proto/outcome.h"
#include "proto/stage.pb.h"
#include "store/blob_store.h"
#include "store/scratch.h"
#include "worker/save_timer.h"

namespace quarry {
namespace {

constexpr double kReportSeconds = 0.1;
constexpr size_t kKeptHeapBytes = 256 << 20;

// SIGTERM has come: the worker is stopping, and waits for one more save.
std::atomic<bool> is_draining = false;

class Attempt final : public JobContext {
 public:
  Attempt(const proto::Assignment& assignment, const Channel& channel, double save_seconds)
      : assignment_(assignment),
        channel_(channel),
        store_(assignment.store()),
        scratch_(store_.scratch_root()),
        save_timer_(save_seconds, NowSeconds()) {}

  proto::JobResult Store() {
    for (const auto& [output, path] : outputs_) {
      ReportProgress(1, std::nullopt);
      const auto& [key, name] = output;
      proto::JobResult& result = key.empty() ? result_ : (*result_.mutable_by_products())[key];
      (*result.mutable_files())[name] = store_.Put(path);
    }
    return result_;
  }

  const std::string& settings() const override { return assignment_.job().settings(); }
  fs::path scratch() const override { return scratch_.path(); }

  std::map<std::string, std::vector<std::string>> inputs() const override {
    std::map<std::string, std::vector<std::string>> names;
    for (const auto& [input, result] : assignment_.inputs()) {
      for (const auto& [name, blob] : result.files()) names[input].push_back(name);
    }
    return names;
  }

  bool HasInput(const std::string& name) const override {
    return assignment_.inputs().contains(name);
  }

  fs::path Input(const std::string& name, const std::string& file) const override {
    const auto& files = assignment_.inputs().at(name).files();
    if (!files.contains(file))
      throw std::out_of_range(std::format("input {} has no {}", name, file));
    return Supply(files.at(file));
  }

  std::map<std::string, std::string> source_paths() const override {
    return {assignment_.source_paths().begin(), assignment_.source_paths().end()};
  }

  std::string SourcePiece(const std::string& digest, uint64_t offset) const override {
    proto::StageEvent event;
    event.mutable_need_piece()->set_digest(digest);
    event.mutable_need_piece()->set_offset(offset);
    return Ask(event).piece();
  }

  fs::path Output(const std::string& name) override { return OutputOf("", name); }

  void Keep(const std::string& name, const std::string& input, const std::string& file) override {
    (*result_.mutable_files())[name] = assignment_.inputs().at(input).files().at(file);
  }

  std::vector<fs::path> ByProducts(const std::string& name) override {
    std::vector<fs::path> paths;
    for (const std::string& key : assignment_.job().by_products()) {
      paths.push_back(OutputOf(key, name));
    }
    return paths;
  }

  void SetMetric(const std::string& name, double value) override {
    (*result_.mutable_metrics())[name] = value;
  }

  void SetProvisional() override { result_.set_provisional(true); }

  void ReportProgress(double fraction, std::optional<double> loss) override {
    event_.mutable_progress()->set_fraction(fraction);
    if (loss) event_.mutable_progress()->set_loss(*loss);
    if (NowSeconds() > last_report_ + kReportSeconds) Flush();
  }

  void Log(std::string_view line) override {
    event_.mutable_progress()->add_log(Sendable(std::string(line)));
    Flush();
  }

  void Note(std::string_view line) override {
    result_.add_notes(Sendable(std::string(line)));
    Log(line);
  }

  bool frugal() const override { return assignment_.frugal(); }

  std::optional<fs::path> saved_state() const override {
    if (!assignment_.has_saved_state()) return std::nullopt;
    return Supply(assignment_.saved_state());
  }

  void SaveStateIfDue(const std::function<void(const fs::path&)>& write) override {
    const double start = NowSeconds();
    if (!is_draining.exchange(false) && !save_timer_.Due(start)) return;
    write(scratch() / "state");
    *event_.mutable_progress()->mutable_saved_state() = store_.Put(scratch() / "state");
    Flush();
    save_timer_.Saved(start, NowSeconds());
  }

 private:
  fs::path OutputOf(const std::string& key, const std::string& name) {
    const fs::path path = scratch() / std::format("output-{}", outputs_.size());
    return outputs_.try_emplace({key, name}, path).first->second;
  }

  fs::path Supply(const proto::Blob& blob) const {
    fs::path& path = supplied_[blob.digest()];
    if (!path.empty()) return path;
    proto::StageEvent event;
    *event.mutable_need() = blob;
    return path = Ask(event).path();
  }

  proto::Supplied Ask(const proto::StageEvent& event) const {
    proto::Supplied reply;
    if (!channel_.Send(event) || !channel_.Receive(reply))
      throw std::runtime_error("the worker has gone");
    return reply;
  }

  void Flush() {
    if (!channel_.Send(event_)) throw std::runtime_error("the worker has gone");
    event_.Clear();
    last_report_ = NowSeconds();
  }

  const proto::Assignment& assignment_;
  const Channel& channel_;
  BlobStore store_;
  Scratch scratch_;
  SaveTimer save_timer_;
  // By digest.
  mutable std::map<std::string, fs::path> supplied_;
  // By the key of a by-product, or none for the job's own result, and by file name.
  std::map<std::pair<std::string, std::string>, fs::path> outputs_;
  proto::JobResult result_;
  proto::StageEvent event_;
  double last_report_ = 0;
};

}  // namespace

bool ReportOpening(const Channel& channel, const std::function<void()>& open) {
  proto::StageEvent event;
  try {
    open();
    event.mutable_outcome()->mutable_result();
  } catch (const std::exception& error) {
    *event.mutable_outcome() = OutcomeOf(error);
  }
  return channel.Send(event) && event.outcome().has_result();
}

void HostStages(const Channel& channel, const StageFinder& find, double save_seconds) {
  std::signal(SIGTERM, [](int) { is_draining = true; });
  for (proto::Assignment assignment; channel.Receive(assignment);) {
    proto::StageEvent event;
    try {
      Attempt attempt(assignment, channel, save_seconds);
      find(assignment.job().stage(), assignment.job().stage_version())(attempt);
      *event.mutable_outcome()->mutable_result() = attempt.Store();
    } catch (const std::exception& error) {
      *event.mutable_outcome() = OutcomeOf(error);
    }
    channel.Send(event);
    // Small jobs reuse the heap as it is; a large one's should not be held through the rest of a
    // run.
    if (mallinfo2().fordblks > kKeptHeapBytes) malloc_trim(0);
  }
}

}  // namespace quarry
