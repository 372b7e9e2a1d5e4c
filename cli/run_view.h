#pragma once

#include <string>

#include "base/file.h"
#include "proto/run.pb.h"
#include "proto/service.pb.h"

namespace quarry {

// Shows a run's progress on stderr: redrawn in place on a terminal, plain log lines elsewhere.
class ProgressView {
 public:
  ProgressView();
  ProgressView(const ProgressView&) = delete;
  ProgressView& operator=(const ProgressView&) = delete;
  // Takes the live view off the screen.
  ~ProgressView();

  void Show(const proto::WatchReply& news);

 private:
  std::string Erase() const;

  bool live_;
  int drawn_lines_ = 0;
  double next_summary_;
};

std::string StatusText(const proto::RunStatus& status);
std::string RunListText(const proto::RunList& list);

std::string RunListJson(const proto::RunList& list);

// Sizes and scores. With a `folder`, also where each output is.
std::string ResultText(const proto::RunStatus& status, const fs::path& folder);

}  // namespace quarry
