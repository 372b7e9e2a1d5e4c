#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <stdexcept>
#include <string>

#include "proto/service.pb.h"
#include "rpc/home.h"

namespace quarry {

// The coordinator cannot be reached just now.
class Unavailable : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An interrupt ended the wait for a reply.
class Interruption : public std::runtime_error {
 public:
  Interruption() : std::runtime_error("interrupted") {}
};

// Calls the coordinator, from one thread. Each call is one try (see proto/service.proto), and
// throws Unavailable, Interruption, InputError or std::runtime_error.
class Client {
 public:
  // An empty address means that of the home's coordinator, looked up again after every failure.
  Client(Home home, std::string address);
  ~Client();

  proto::RunStatus Submit(const std::string& id, const proto::Recipe& recipe);
  proto::RunStatus Resume(const std::string& id);
  proto::RunStatus Cancel(const std::string& id);
  proto::RunList ListRuns();
  proto::WatchReply Watch(const std::string& id, uint64_t log_lines,
                          std::chrono::milliseconds wait);
  std::string ReadBlob(const proto::Blob& blob, uint64_t offset);

  proto::ClaimReply Claim(const std::string& worker, uint64_t memory_bytes);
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
