#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "base/error.h"
#include "proto/service.pb.h"
#include "rpc/home.h"
#include "store/store.h"

namespace quarry {

// An interrupt ended the wait for a reply.
class Interruption : public std::runtime_error {
 public:
  Interruption() : std::runtime_error("interrupted") {}
};

// Calls the coordinator, from one thread. Each call is one try (see proto/service.proto), and
// throws Unavailable, Interruption, InputError, DamagedBlob or std::runtime_error.
class Client {
 public:
  // An empty address means that of the home's coordinator, looked up again after every failure.
  Client(Home home, std::string address);
  // With a connection of its own, for another thread.
  Client(const Client& other);
  Client& operator=(const Client&) = delete;
  ~Client();

  // For how long after an interrupt the calls that hand in work may go on.
  void SetDrain(double seconds);

  proto::Paths Offer(const proto::Paths& paths);
  proto::RunStatus Submit(const proto::SubmitRequest& request);
  proto::RunStatus Resume(const proto::SubmitRequest& request);
  proto::Recipe GetRecipe(const std::string& id);
  proto::Trace GetTrace(const std::string& id);
  proto::RunStatus Cancel(const std::string& id);
  proto::RunList ListRuns();
  proto::WatchReply Watch(const std::string& id, uint64_t log_lines,
                          std::chrono::milliseconds wait);
  proto::WatchList ListWatches();
  proto::WatchStatus AddWatch(const proto::Watch& watch);
  void RemoveWatch(const std::string& name);
  proto::WatchList PassNow(const proto::PassRequest& request);
  proto::CollectReply Collect(const proto::CollectRequest& request);
  proto::Backup Dump();
  void Ping();

  std::string ReadBlob(const proto::Blob& blob, uint64_t offset);
  // `from_hub`: the coordinator may have to download the bytes first.
  std::string ReadSource(const std::string& key, const std::string& digest, uint64_t offset,
                         bool from_hub = false);
  void CheckBlob(const proto::Blob& blob);
  // Sends a file that is that blob, chunk by chunk.
  void WriteBlob(const fs::path& path, const proto::Blob& blob, bool is_upload,
                 const Persister& persist);

  proto::ClaimReply Claim(const proto::ClaimRequest& request);
  // Both return whether the lease still held.
  bool Heartbeat(const proto::Assignment& assignment, const proto::Progress& progress);
  bool Finish(const proto::Assignment& assignment, const proto::Outcome& outcome);

 private:
  class Connection;
  std::unique_ptr<Connection> connection_;
};

// Repeats `call` while the coordinator is unavailable, saying so once on stderr. Returns false if
// interrupted first.
bool Persist(const std::function<void()>& call);

}  // namespace quarry
