#include "cli/run_view.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <format>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/clock.h"
#include "base/text.h"
#include "cli/table.h"
#include "coordinator/report.h"

namespace quarry {
namespace {

using proto::RunStatus;

constexpr size_t kBarWidth = 40;
constexpr double kSummarySeconds = 30;

std::string Duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 60) return std::format("{} s", whole);
  if (whole < 3600) return std::format("{} min {:02} s", whole / 60, whole % 60);
  return std::format("{} h {:02} min", whole / 3600, whole % 3600 / 60);
}

std::string JobCount(const RunStatus& status) {
  return std::format("{}/{}", status.total_jobs() - status.remaining_jobs(), status.total_jobs());
}

std::string Headline(const RunStatus& status) {
  std::string line = JobCount(status) + " jobs";
  if (status.has_seconds_left()) line += ", about " + Duration(status.seconds_left()) + " left";
  if (status.state() == RunStatus::RUNNING && status.running().empty()) {
    line += ", waiting for a worker";
  }
  return line;
}

// One cell for each job, and so for each block, or for several where there are many.
std::string Bar(const std::string& jobs) {
  const size_t width = std::min(jobs.size(), kBarWidth);
  std::string bar;
  for (size_t cell = 0; cell < width; ++cell) {
    const size_t first = cell * jobs.size() / width;
    const std::string own = jobs.substr(first, (cell + 1) * jobs.size() / width - first);
    bar += own.contains('r') ? '>' : own.contains('w') ? '.' : '#';
  }
  return bar;
}

std::string StageRows(const RunStatus& status) {
  Table stages;
  for (const proto::StageStatus& stage : status.stages()) {
    stages.push_back(
        {stage.name(),
         std::format("{}/{}", std::ranges::count(stage.jobs(), 'd'), stage.jobs().size()),
         Bar(stage.jobs())});
  }
  Table running;
  for (const proto::RunningJob& job : status.running()) {
    running.push_back({job.label(), std::format("{:3.0f} %", 100 * job.fraction()),
                       job.has_loss() ? std::format("loss {:.3e}", job.loss()) : ""});
  }
  return FormatTable(stages, "  ") + FormatTable(running, "  > ");
}

}  // namespace

ProgressView::ProgressView()
    : live_(isatty(STDERR_FILENO) == 1 && GetEnv("TERM").value_or("dumb") != "dumb"),
      next_summary_(NowSeconds() + kSummarySeconds) {}

ProgressView::~ProgressView() { std::cerr << Erase(); }

std::string ProgressView::Erase() const {
  return drawn_lines_ == 0 ? "" : "\r\x1b[" + std::to_string(drawn_lines_) + "A\x1b[J";
}

void ProgressView::Show(const proto::WatchReply& news) {
  const RunStatus& status = news.status();
  std::string text = Erase();
  for (const std::string& line : news.log()) {
    // The caller reports the error that ends a run.
    if (!status.error().empty() && line.ends_with(StateName(status) + ": " + status.error()))
      continue;
    const bool notable = line.contains(" note: ") || line.contains(": will be re") ||
                         line.contains(": waits: ") || line.contains(": is parked ");
    if (!live_ || notable) text += Printable(line) + '\n';
  }
  if (live_) {
    winsize size{};
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0 || size.ws_row == 0) size = {24, 80};
    std::istringstream lines(Printable(status.model()) + '\n' + Headline(status) + '\n' +
                             StageRows(status));
    // Lines that wrapped or scrolled could not be erased again.
    drawn_lines_ = 0;
    for (std::string line; drawn_lines_ + 1 < size.ws_row && std::getline(lines, line);) {
      text += line.substr(0, size.ws_col - 1) + '\n';
      ++drawn_lines_;
    }
  } else if (NowSeconds() >= next_summary_) {
    next_summary_ = NowSeconds() + kSummarySeconds;
    text += Headline(status) + '\n';
  }
  std::cerr << text;
}

std::string StatusText(const RunStatus& status) {
  Table head = {{"Run", status.id()},
                {"Model", status.model()},
                {"State", StateName(status) + ", " + Headline(status)}};
  if (!status.error().empty()) head.push_back({"Error", status.error()});
  for (const std::string& why : status.waiting()) head.push_back({"Waiting", why});
  for (const proto::ParkedJob& job : status.parked()) {
    head.push_back({"Parked", job.label()});
    for (const std::string& attempt : job.history()) head.push_back({"", "  " + attempt});
  }
  return FormatTable(head) +
         (status.outputs().empty() ? StageRows(status) : ResultText(status, {}));
}

std::string RunListText(const proto::RunList& list) {
  Table rows = {{"run", "state", "jobs", "model"}};
  for (const RunStatus& run : list.runs()) {
    rows.push_back({run.id(), StateName(run), JobCount(run), run.model()});
  }
  return FormatTable(rows);
}

std::string RunListJson(const proto::RunList& list) {
  auto runs = nlohmann::ordered_json::array();
  for (const RunStatus& run : list.runs()) runs.push_back(Report(run));
  return runs.dump(2) + '\n';
}

std::string ResultText(const RunStatus& status, const fs::path& folder) {
  const bool scored = !status.outputs(0).scores().empty();
  Table rows = {{"output", "size"}};
  if (scored) rows[0].insert(rows[0].end(), {"perplexity (source)", "KL", "top-1"});
  if (!folder.empty()) rows[0].emplace_back("files");
  for (const proto::FinishedOutput& output : status.outputs()) {
    auto& row = rows.emplace_back(std::vector{output.name(), FormatBytes(OutputBytes(output))});
    if (const auto& scores = output.scores(); scored) {
      row.push_back(
          std::format("{:.2f} ({:.2f})", scores.at("perplexity"), scores.at("source_perplexity")));
      row.push_back(std::format("{:.4g}", scores.at("kl")));
      row.push_back(std::format("{:.1f} %", 100 * scores.at("top1")));
    }
    if (!folder.empty()) row.push_back(folder / output.name());
  }
  Table more;
  for (const proto::FinishedOutput& output : status.outputs()) {
    for (const ScoreLine& line : ScoreLines(output)) {
      if (line.source.empty() || line.measure == "Perplexity") continue;
      more.push_back(
          {output.name(), line.measure, std::format("{} (source {})", line.output, line.source)});
    }
    if (!output.published().empty())
      more.push_back({output.name(), "Published", output.published()});
  }
  std::string text = FormatTable(rows) + FormatTable(more) +
                     std::format("{} of {} jobs executed, the rest cached.", status.executed_jobs(),
                                 status.total_jobs());
  if (!status.notes().empty())
    text += std::format(" Notes in the report: {}.", status.notes_size());
  if (!folder.empty()) text += " Report: " + Printable(folder / "report.html");
  return text + '\n';
}

}  // namespace quarry
