#include "worker/stage_host.h"

#include <malloc.h>
#include <utf8_validity.h>

#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "proto/stage.pb.h"
#include "store/blob_store.h"
#include "store/scratch.h"
#include "worker/save_timer.h"

namespace quarry {
namespace {

constexpr double kReportSeconds = 0.1;
constexpr size_t kKeptHeapBytes = 256 << 20;

// Messages may quote users' bytes, which a Protobuf string could not carry.
std::string Sendable(std::string text) {
  for (size_t valid = 0; (valid = utf8_range::SpanStructurallyValid(text)) < text.size();) {
    text[valid] = '?';
  }
  return text;
}

// Brings the inputs from the store's disk or server while the job computes.
void ReadAhead(const std::stop_token& stop, const std::map<std::string, Files>& inputs) {
  constexpr uint64_t kChunk = 1 << 20;
  try {
    for (const auto& [input, files] : inputs) {
      // Of a whole folder, such as an output, a job reads only a little.
      if (files.size() != 1) continue;
      const File file = File::Open(files.begin()->second);
      const uint64_t size = file.size();
      for (uint64_t at = 0; at < size && !stop.stop_requested(); at += kChunk) {
        file.ReadAhead(at, kChunk);
      }
    }
  } catch (const std::system_error&) {
    return;  // The job meets the same fault, and reports it.
  }
}

class Attempt final : public JobContext {
 public:
  Attempt(const proto::Assignment& assignment, const Channel& channel, double save_seconds)
      : assignment_(assignment),
        channel_(channel),
        store_(assignment.store()),
        scratch_(store_.scratch_root()),
        save_timer_(save_seconds, NowSeconds()) {
    for (const auto& [input, result] : assignment.inputs()) {
      Files& files = inputs_[input];
      for (const auto& [name, blob] : result.files()) {
        if (!store_.Has(blob)) throw std::runtime_error("an input is missing from the store");
        files[name] = store_.Path(blob);
      }
    }
    reader_ = std::jthread(ReadAhead, inputs_);
  }

  proto::JobResult Store() {
    for (const auto& [output, path] : outputs_) {
      const auto& [key, name] = output;
      proto::JobResult& result = key.empty() ? result_ : (*result_.mutable_by_products())[key];
      (*result.mutable_files())[name] = store_.Put(path);
    }
    return result_;
  }

  const std::string& settings() const override { return assignment_.job().settings(); }
  const std::map<std::string, Files>& inputs() const override { return inputs_; }
  fs::path scratch() const override { return scratch_.path(); }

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
    return store_.Path(assignment_.saved_state());
  }

  void SaveStateIfDue(const std::function<void(const fs::path&)>& write) override {
    const double start = NowSeconds();
    if (!save_timer_.Due(start)) return;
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
  std::map<std::string, Files> inputs_;
  // By the key of a by-product, or none for the job's own result, and by file name.
  std::map<std::pair<std::string, std::string>, fs::path> outputs_;
  proto::JobResult result_;
  proto::StageEvent event_;
  double last_report_ = 0;
  std::jthread reader_;
};

}  // namespace

void HostStages(const Channel& channel, StageFinder find, double save_seconds) {
  for (proto::Assignment assignment; channel.Receive(assignment);) {
    proto::StageEvent event;
    try {
      Attempt attempt(assignment, channel, save_seconds);
      find(assignment.job().stage(), assignment.job().stage_version())(attempt);
      *event.mutable_outcome()->mutable_result() = attempt.Store();
    } catch (const InputError& error) {
      event.mutable_outcome()->set_invalid_input(Sendable(error.what()));
    } catch (const std::bad_alloc&) {
      event.mutable_outcome()->set_out_of_memory(true);
    } catch (const std::exception& error) {
      // libtorch appends a stack trace, and has no type of error for the CPU's memory.
      const std::string message = error.what();
      event.mutable_outcome()->set_failure(Sendable(message.substr(0, message.find('\n'))));
      if (message.find("allocate memory") != std::string::npos) {
        event.mutable_outcome()->set_out_of_memory(true);
      }
    }
    channel.Send(event);
    // Small jobs reuse the heap as it is; a large one's should not be held through the rest of a
    // run.
    if (mallinfo2().fordblks > kKeptHeapBytes) malloc_trim(0);
  }
}

}  // namespace quarry
