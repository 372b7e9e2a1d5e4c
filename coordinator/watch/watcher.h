#pragma once

#include <mutex>
#include <stop_token>

#include "coordinator/publish/publisher.h"
#include "proto/service.pb.h"

namespace quarry {

// Keeps the watches, and makes their passes when they are due. Any thread may call it; changes wait
// for a pass that is under way. An unknown name is an InputError.
class Watcher {
 public:
  Watcher(Desk& desk, const Publisher& publisher, Home home)
      : desk_(desk), publisher_(publisher), home_(std::move(home)) {}

  // With `asks_hub`, also checks that it may publish.
  proto::WatchStatus Add(proto::Watch watch, bool asks_hub);
  void Remove(const std::string& name);
  proto::WatchList List() const;
  proto::WatchList PassNow(const proto::PassRequest& request);

  // Returns once asked to stop, or the desk closes.
  void Serve(const std::stop_token& stop);

 private:
  // Of a webhook that has not answered.
  struct Backoff {
    int failures = 0;
    double next_try = 0;
  };

  std::map<std::string, proto::WatchRecord> Read(const std::string& name = "") const;
  void CloseNights(proto::WatchRecord& record);
  // Returns whether there is no more to do about it.
  bool Announce(const proto::Watch& watch, proto::Night& night);
  void FreeDownloads(const std::string& watch);

  Desk& desk_;
  const Publisher& publisher_;
  Home home_;
  // Held by whoever may change a record.
  std::mutex mutex_;
  std::map<std::string, Backoff> backoffs_;
};

}  // namespace quarry
