#pragma once

#include <grpcpp/server_context.h>

#include <functional>
#include <initializer_list>
#include <string>

#include "coordinator/access.h"
#include "coordinator/desk.h"
#include "coordinator/uploads.h"
#include "coordinator/watch/watcher.h"
#include "proto/service.grpc.pb.h"

namespace quarry {

// What the calls work on.
struct Backend {
  Desk& desk;
  Access& access;
  const Store& store;
  // Null unless blobs are streamed through the coordinator.
  Receiver* receiver;
  Uploads& uploads;
  const Publisher& publisher;
  Watcher& watcher;
  // It ends with the command that it serves.
  bool is_private;
  fs::path home;
  // How long a claim may wait for a job.
  double claim_seconds;
};

// Workers' calls hold no thread while they wait, as there may be thousands.
using GeneratedService =
    proto::Coordinator::WithCallbackMethod_Claim<proto::Coordinator::WithCallbackMethod_Heartbeat<
        proto::Coordinator::WithCallbackMethod_Finish<proto::Coordinator::Service>>>;

// The coordinator behind gRPC: checks roles and limits, and maps errors to statuses.
class Service final : public GeneratedService {
 public:
  explicit Service(Backend backend) : b_(std::move(backend)) {}

 private:
  using Context = grpc::ServerContext;
  using Callback = grpc::CallbackServerContext;
  using Reactor = grpc::ServerUnaryReactor;
  using Status = grpc::Status;
  using Roles = std::initializer_list<Role>;

  Status Offer(Context* context, const proto::Paths* request, proto::Paths* reply) override;
  Status Submit(Context* context, const proto::SubmitRequest* request,
                proto::RunStatus* reply) override;
  Status Resume(Context* context, const proto::SubmitRequest* request,
                proto::RunStatus* reply) override;
  Status GetRecipe(Context* context, const proto::RunId* request, proto::Recipe* reply) override;
  Status GetTrace(Context* context, const proto::RunId* request, proto::Trace* reply) override;
  Status Cancel(Context* context, const proto::RunId* request, proto::RunStatus* reply) override;
  Status ListRuns(Context* context, const proto::Nothing* request, proto::RunList* reply) override;
  Status Watch(Context* context, const proto::WatchRequest* request,
               proto::WatchReply* reply) override;
  Status ListWatches(Context* context, const proto::Nothing* request,
                     proto::WatchList* reply) override;
  Status ReadBlob(Context* context, const proto::ReadBlobRequest* request,
                  proto::Chunk* reply) override;
  Status WriteBlob(Context* context, const proto::WriteBlobRequest* request,
                   proto::WriteBlobReply* reply) override;
  Status CheckBlob(Context* context, const proto::Blob* request, proto::Nothing* reply) override;
  Reactor* Claim(Callback* context, const proto::ClaimRequest* request,
                 proto::ClaimReply* reply) override;
  Reactor* Heartbeat(Callback* context, const proto::HeartbeatRequest* request,
                     proto::LeaseReply* reply) override;
  Reactor* Finish(Callback* context, const proto::FinishRequest* request,
                  proto::LeaseReply* reply) override;
  Status ReadSource(Context* context, const proto::ReadSourceRequest* request,
                    proto::Chunk* reply) override;
  Status AddWatch(Context* context, const proto::Watch* request,
                  proto::WatchStatus* reply) override;
  Status RemoveWatch(Context* context, const proto::WatchName* request,
                     proto::Nothing* reply) override;
  Status PassNow(Context* context, const proto::PassRequest* request,
                 proto::WatchList* reply) override;
  Status Collect(Context* context, const proto::CollectRequest* request,
                 proto::CollectReply* reply) override;
  Status Dump(Context* context, const proto::Nothing* request, proto::Backup* reply) override;
  Status Ping(Context* context, const proto::Nothing* request, proto::Nothing* reply) override;

  // Calls `handle` if the caller is the operator or has one of the roles.
  Status Serve(const grpc::ServerContextBase& context, Roles roles,
               const std::function<void(Role)>& handle) const;
  Reactor* ServeWorker(Callback& context, Desk::Request request) const;

  // With its uploads in place, and its right to publish checked. Uploads that `earlier` names may
  // be named again.
  proto::Plan Plan(const proto::SubmitRequest& request, Role role, proto::Recipe earlier) const;

  Backend b_;
};

}  // namespace quarry
