#pragma once

#include <stop_token>

#include "coordinator/errands.h"
#include "coordinator/publish/credentials.h"
#include "coordinator/publish/redact.h"
#include "hub/publish.h"
#include "rpc/home.h"

namespace quarry {

// All that the coordinator writes to the Hub. Any thread may call it.
class Publisher {
 public:
  Publisher(Desk& desk, const Store& store, Home home, const fs::path& credentials)
      : desk_(desk), store_(store), home_(std::move(home)), credentials_(credentials) {}

  // Names the credential that the recipe will publish with, if it publishes.
  void Authorize(proto::Recipe& recipe, bool is_operator) const;

  // Raise as InputErrors what the Hub would refuse at the end. Both change nothing there.
  void Check(const proto::Plan& plan) const;
  void Check(const proto::Publish& target, const std::string& subject) const;

  // Stage "publish".
  Errands errands() const;

  // Uploads the logs of failed runs whose recipes ask for it, until the desk closes.
  void SendLogs(const std::stop_token& stop) const;

 private:
  // The runs that made an output, as they may be shown.
  struct History {
    // The last one.
    proto::RunStatus status;
    proto::Trace trace;
    std::vector<UploadFile> logs;
  };

  HubTarget Target(const proto::Publish& target, const std::string& subject) const;
  HubTarget LogTarget(const proto::Publish& target) const;
  History Recall(const std::function<std::vector<std::string>(Scheduler&)>& runs,
                 const std::string& folder) const;
  proto::JobResult PublishOutput(const proto::Assignment& assignment,
                                 const std::function<void(double)>& progress) const;
  std::string SendLog(const std::string& id, const std::stop_token& stop) const;

  Desk& desk_;
  const Store& store_;
  Home home_;
  Credentials credentials_;
};

}  // namespace quarry
