#include "rpc/client.h"

#include <grpcpp/create_channel.h>

#include <iostream>

#include "base/error.h"
#include "base/interrupt.h"
#include "proto/service.grpc.pb.h"
#include "rpc/transport.h"

namespace quarry {
namespace {

using Stub = proto::Coordinator::Stub;
using std::chrono::milliseconds;
using std::chrono::system_clock;

constexpr milliseconds kCallLimit(30'000);
// Planning hashes a local model's files the first time that it sees them.
constexpr milliseconds kPlanLimit = std::chrono::hours(6);
// What is left to any call once the process has been told to stop.
constexpr milliseconds kGrace(1000);

proto::RunId Id(const std::string& id) {
  proto::RunId request;
  request.set_id(id);
  return request;
}

}  // namespace

class Client::Connection {
 public:
  Connection(Home home, std::string address) : home_(std::move(home)), given_(std::move(address)) {}

  // `may_drop`: an interrupt ends the wait at once.
  template <typename Request, typename Reply>
  Reply Call(std::unique_ptr<grpc::ClientAsyncResponseReader<Reply>> (Stub::*start)(
                 grpc::ClientContext*, const Request&, grpc::CompletionQueue*),
             const Request& request, bool may_drop, milliseconds limit = kCallLimit) {
    if (!stub_) Connect();
    grpc::ClientContext context;
    context.AddMetadata("authorization", "Bearer " + token_);
    context.set_deadline(system_clock::now() + limit);
    grpc::CompletionQueue queue;
    Reply reply;
    grpc::Status status;
    const auto call = (*stub_.*start)(&context, request, &queue);
    call->Finish(&reply, &status, this);

    const auto grace_end = system_clock::now() + (may_drop ? milliseconds(0) : kGrace);
    void* tag = nullptr;
    bool ok = false;
    while (queue.AsyncNext(&tag, &ok, system_clock::now() + milliseconds(20)) ==
           grpc::CompletionQueue::TIMEOUT) {
      if (Interrupted() != 0 && system_clock::now() > grace_end) context.TryCancel();
    }
    if (!status.ok()) Fail(status);
    return reply;
  }

 private:
  void Connect() {
    address_ = given_.empty() ? home_.AnnouncedAddress().value_or("") : given_;
    if (address_.empty()) {
      throw Unavailable(std::format(
          "no coordinator is running for {}; start `quarry coordinator`, or name one with "
          "--coordinator",
          home_.root().string()));
    }
    PrepareTransport(address_);
    token_ = home_.Token().value_or("none");
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    // A shared connection would remember earlier failures, and back off.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetMaxReceiveMessageSize(-1);
    stub_ = proto::Coordinator::NewStub(
        grpc::CreateCustomChannel(address_, grpc::InsecureChannelCredentials(), arguments));
  }

  [[noreturn]] void Fail(const grpc::Status& status) {
    const grpc::StatusCode code = status.error_code();
    if (code == grpc::CANCELLED && Interrupted() != 0) throw Interruption();
    if (code == grpc::INVALID_ARGUMENT || code == grpc::UNAUTHENTICATED) {
      throw InputError("{}", status.error_message());
    }
    if (code != grpc::UNAVAILABLE && code != grpc::DEADLINE_EXCEEDED && code != grpc::CANCELLED) {
      throw std::runtime_error(status.error_message());
    }
    stub_.reset();
    throw Unavailable(
        std::format("no coordinator answers at {}; is `quarry coordinator` running?", address_));
  }

  Home home_;
  std::string given_;
  std::string address_;
  std::string token_;
  std::unique_ptr<Stub> stub_;
};

Client::Client(Home home, std::string address)
    : connection_(std::make_unique<Connection>(std::move(home), std::move(address))) {}

Client::~Client() = default;

proto::RunStatus Client::Submit(const std::string& id, const proto::Recipe& recipe) {
  proto::SubmitRequest request;
  request.set_id(id);
  *request.mutable_recipe() = recipe;
  return connection_->Call(&Stub::AsyncSubmit, request, /*may_drop=*/true, kPlanLimit);
}

proto::RunStatus Client::Resume(const std::string& id) {
  return connection_->Call(&Stub::AsyncResume, Id(id), /*may_drop=*/true, kPlanLimit);
}

proto::RunStatus Client::Cancel(const std::string& id) {
  return connection_->Call(&Stub::AsyncCancel, Id(id), /*may_drop=*/false);
}

proto::RunList Client::ListRuns() {
  return connection_->Call(&Stub::AsyncListRuns, proto::Nothing(), /*may_drop=*/true);
}

proto::WatchReply Client::Watch(const std::string& id, uint64_t log_lines, milliseconds wait) {
  proto::WatchRequest request;
  request.set_id(id);
  request.set_log_lines(log_lines);
  request.set_wait_ms(wait.count());
  return connection_->Call(&Stub::AsyncWatch, request, /*may_drop=*/false);
}

std::string Client::ReadBlob(const proto::Blob& blob, uint64_t offset) {
  if (Interrupted() != 0) throw Interruption();
  proto::ReadBlobRequest request;
  *request.mutable_blob() = blob;
  request.set_offset(offset);
  return std::move(
      *connection_->Call(&Stub::AsyncReadBlob, request, /*may_drop=*/true).mutable_data());
}

proto::ClaimReply Client::Claim(const std::string& worker, uint64_t memory_bytes) {
  proto::ClaimRequest request;
  request.set_worker(worker);
  request.set_memory_bytes(memory_bytes);
  return connection_->Call(&Stub::AsyncClaim, request, /*may_drop=*/true);
}

bool Client::Heartbeat(const proto::Assignment& assignment, const proto::Progress& progress) {
  proto::HeartbeatRequest request;
  request.set_key(assignment.job().key());
  request.set_token(assignment.token());
  *request.mutable_progress() = progress;
  return connection_->Call(&Stub::AsyncHeartbeat, request, /*may_drop=*/false).accepted();
}

bool Client::Finish(const proto::Assignment& assignment, const proto::Outcome& outcome) {
  proto::FinishRequest request;
  request.set_key(assignment.job().key());
  request.set_token(assignment.token());
  *request.mutable_outcome() = outcome;
  return connection_->Call(&Stub::AsyncFinish, request, /*may_drop=*/false).accepted();
}

bool Persist(const std::function<void()>& call) {
  for (bool told = false;; told = true) {
    try {
      call();
      return true;
    } catch (const Interruption&) {
      return false;
    } catch (const Unavailable& error) {
      if (!told && Interrupted() == 0) std::cerr << "quarry: waiting: " << error.what() << '\n';
      if (!Sleep(milliseconds(200))) return false;
    }
  }
}

}  // namespace quarry
