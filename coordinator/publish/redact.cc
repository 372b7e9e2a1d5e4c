#include "coordinator/publish/redact.h"

#include <absl/strings/str_replace.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <format>
#include <regex>
#include <utility>

#include "base/file.h"
#include "base/text.h"
#include "recipe/recipe.h"

namespace quarry {
namespace {

// std::regex recurses for each letter.
constexpr size_t kLongestWord = 300;
constexpr const char* kSeparators = " \t\r\n'\"`(),;=<>";

std::string Relative(const fs::path& path) {
  return "./" + (path.has_filename() ? path : path.parent_path()).filename().string();
}

std::string HostName() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return host.data();
}

std::string RedactWord(const std::string& word, const std::map<std::string, std::string>& names) {
  static const std::regex kToken(R"(hf_\w{16,})");
  static const std::regex kAddress(
      R"(\d+(\.\d+){3}(:\d+)?|[A-Za-z][\w.-]*:\d+|\[[\da-fA-F:]+\](:\d+)?)");
  static const std::regex kInnerAddress(R"(\b\d{1,3}(\.\d{1,3}){3}\b|^ipv6:)");
  if (word.size() > kLongestWord) return "[...]";
  if (const auto found = names.find(word); found != names.end()) return found->second;
  if (word.contains("://") && !word.starts_with("hf://")) return "[url]";
  // The standard library's errors put paths in brackets.
  if (word.starts_with("[/") || word.starts_with("{/"))
    return word[0] + RedactWord(word.substr(1), names);
  if (word.size() > 1 && (word.starts_with('/') || word.starts_with("~/"))) {
    // Higher up, the last name may be a user's.
    const bool is_deep = std::ranges::count(word, '/') > 3;
    return is_deep ? "[folder]" + word.substr(word.rfind('/')) : "[path]";
  }
  if (word.find_first_of(".:") != std::string::npos &&
      (std::regex_match(word, kAddress) || std::regex_search(word, kInnerAddress)))
    return "[host]";
  return !word.contains("hf_") ? word : std::regex_replace(word, kToken, "[token]");
}

}  // namespace

void Redactor::Learn(const proto::RunRecord& run) {
  proto::Recipe recipe = run.recipe();
  for (const std::string* path : LocalPaths(recipe)) phrases_[*path] = Relative(*path);
  for (const std::string& worker : run.named_workers()) {
    const std::string alias = std::format("[worker-{}]", names_.size() + 1);
    names_.try_emplace(worker, alias);
    if (worker.find_first_of(kSeparators) != std::string::npos) phrases_[worker] = names_[worker];
  }
}

std::string Redactor::operator()(std::string text) const {
  // In this order, a path goes before the folders that hold it.
  for (const auto& [phrase, alias] : phrases_) absl::StrReplaceAll({{phrase, alias}}, &text);
  // It may have spaces.
  if (const std::string home = ExpandHome("~"); home.size() > 1)
    absl::StrReplaceAll({{home + "/", "/home/user/"}}, &text);
  std::map<std::string, std::string> names = names_;
  const std::string host = HostName();
  names[host] = names[host.substr(0, host.find('.'))] = "[host]";

  std::string clean;
  for (size_t at = 0; at < text.size();) {
    size_t end = std::min(text.size(), text.find_first_of(kSeparators, at));
    while (end > at && (text[end - 1] == ':' || text[end - 1] == '.')) --end;
    clean += end > at ? RedactWord(text.substr(at, end - at), names) : text.substr(at, 1);
    at = std::max(end, at + 1);
  }
  return clean;
}

void Redactor::Clean(proto::Trace& trace) const {
  std::map<std::string, std::string> workers = names_;
  for (proto::Span& span : *trace.mutable_spans()) {
    const std::string alias = std::format("[worker-{}]", workers.size() + 1);
    span.set_worker(workers.try_emplace(span.worker(), alias).first->second);
    span.set_label((*this)(span.label()));
    span.set_failure((*this)(span.failure()));
  }
  for (proto::TracedJob& job : *trace.mutable_jobs()) {
    job.set_label((*this)(job.label()));
    for (const auto& [name, value] : std::exchange(*job.mutable_metrics(), {}))
      (*job.mutable_metrics())[(*this)(name)] = value;
  }
}

proto::Recipe WithoutPaths(proto::Recipe recipe) {
  for (std::string* path : LocalPaths(recipe)) *path = Relative(*path);
  return recipe;
}

}  // namespace quarry
