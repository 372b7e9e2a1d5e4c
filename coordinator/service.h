#pragma once

#include <grpcpp/server_context.h>

#include <condition_variable>
#include <functional>
#include <mutex>
#include <string>

#include "coordinator/scheduler.h"
#include "proto/service.grpc.pb.h"

namespace quarry {

// The scheduler behind gRPC: checks the token, takes the lock, and maps errors to statuses.
class Service final : public proto::Coordinator::Service {
 public:
  Service(Scheduler& scheduler, const BlobStore& store, fs::path home, std::string token);

  // Runs `change` under the lock and wakes the calls that wait. A ledger failure ends the process,
  // whose memory is then ahead of its disk; a restart goes on from what is stored.
  void Change(const std::function<void(Scheduler&)>& change);

  // Makes waiting calls return.
  void Stop();

 private:
  using Context = grpc::ServerContext;
  using Status = grpc::Status;

  Status Submit(Context* context, const proto::SubmitRequest* request,
                proto::RunStatus* reply) override;
  Status Resume(Context* context, const proto::RunId* request, proto::RunStatus* reply) override;
  Status Cancel(Context* context, const proto::RunId* request, proto::RunStatus* reply) override;
  Status ListRuns(Context* context, const proto::Nothing* request, proto::RunList* reply) override;
  Status Watch(Context* context, const proto::WatchRequest* request,
               proto::WatchReply* reply) override;
  Status ReadBlob(Context* context, const proto::ReadBlobRequest* request,
                  proto::Chunk* reply) override;
  Status Claim(Context* context, const proto::ClaimRequest* request,
               proto::ClaimReply* reply) override;
  Status Heartbeat(Context* context, const proto::HeartbeatRequest* request,
                   proto::LeaseReply* reply) override;
  Status Finish(Context* context, const proto::FinishRequest* request,
                proto::LeaseReply* reply) override;

  Status Serve(const Context& context, const std::function<void()>& handle) const;
  // Calls `done` under the lock, after every change, until it returns true or the time is up.
  void Await(std::chrono::milliseconds limit, const std::function<bool()>& done);

  Scheduler& scheduler_;
  const BlobStore& store_;
  fs::path home_;
  std::string authorization_;
  std::mutex mutex_;
  std::condition_variable changed_;
  bool stopping_ = false;
};

}  // namespace quarry
