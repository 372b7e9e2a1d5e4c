#include "rpc/client.h"

#include <grpcpp/create_channel.h>

#include <future>
#include <iostream>

#include "base/clock.h"
#include "base/digest.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "proto/service.grpc.pb.h"
#include "rpc/secrets.h"
#include "rpc/transport.h"

namespace quarry {
namespace {

using Stub = proto::Coordinator::Stub;
using std::chrono::milliseconds;
using std::chrono::system_clock;

constexpr milliseconds kCallLimit(30'000);
// Planning hashes a local model's files the first time that it sees them.
constexpr milliseconds kPlanLimit = std::chrono::hours(6);
// Longer than the Hub's rate limits last.
constexpr milliseconds kHubLimit = std::chrono::minutes(10);
// A heartbeat that takes longer is better sent on a new connection.
constexpr milliseconds kBeatLimit(5000);
// What is left to a call once the process has been told to stop.
constexpr double kGraceSeconds = 2;

class Missing : public std::runtime_error {
 public:
  Missing() : std::runtime_error("a blob is missing") {}
};

proto::RunId Id(const std::string& id) {
  proto::RunId request;
  request.set_id(id);
  return request;
}

}  // namespace

class Client::Connection {
 public:
  Connection(Home home, std::string address) : home_(std::move(home)), given_(std::move(address)) {}

  std::unique_ptr<Connection> Copy() const { return std::make_unique<Connection>(home_, given_); }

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

    const double grace_end = may_drop ? 0 : NowSeconds() + kGraceSeconds;
    void* tag = nullptr;
    bool ok = false;
    while (queue.AsyncNext(&tag, &ok, system_clock::now() + milliseconds(20)) ==
           grpc::CompletionQueue::TIMEOUT) {
      if (Interrupted() == 0) continue;
      if (!drain_end_) drain_end_ = NowSeconds() + drain_seconds;
      if (NowSeconds() > grace_end && (may_drop || NowSeconds() > *drain_end_)) context.TryCancel();
    }
    if (!status.ok()) Fail(status);
    return reply;
  }

  double drain_seconds = 0;

 private:
  void Connect() {
    address_ = given_.empty() ? home_.AnnouncedAddress().value_or("") : given_;
    if (address_.empty()) {
      throw Unavailable(std::format(
          "no coordinator is running for {}; start `quarry coordinator`, or name one with "
          "--coordinator",
          home_.root().string()));
    }
    SilenceGrpc();
    const std::optional<std::string> authority =
        IsUnixSocket(address_) || given_.empty() ? std::nullopt : GetEnv("QUARRY_CA");
    if (!authority && !IsLocal(address_)) {
      throw InputError(
          "{} is not on this machine, and so needs TLS; set QUARRY_CA to the coordinator's {}",
          address_, kCertificateFile);
    }
    const auto credentials =
        authority ? grpc::SslCredentials({.pem_root_certs = ReadSecret(ExpandHome(*authority))})
                  : grpc::InsecureChannelCredentials();
    token_ = home_.Token().value_or("none");
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    // A shared connection would remember earlier failures, and back off.
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetMaxReceiveMessageSize(-1);
    stub_ =
        proto::Coordinator::NewStub(grpc::CreateCustomChannel(address_, credentials, arguments));
  }

  [[noreturn]] void Fail(const grpc::Status& status) {
    const grpc::StatusCode code = status.error_code();
    if (code == grpc::CANCELLED && Interrupted() != 0) throw Interruption();
    const std::string& message = status.error_message();
    if (code == grpc::INVALID_ARGUMENT || code == grpc::UNAUTHENTICATED ||
        code == grpc::PERMISSION_DENIED) {
      throw InputError("{}", message);
    }
    if (code == grpc::NOT_FOUND) throw Missing();
    if (code == grpc::ABORTED) throw Unavailable(message);
    if (code != grpc::UNAVAILABLE && code != grpc::DEADLINE_EXCEEDED && code != grpc::CANCELLED) {
      throw std::runtime_error(message);
    }
    stub_.reset();
    if (message.contains("certificate verify failed") ||
        message.contains("not in peer certificate") || message.contains("Hostname Verification")) {
      throw InputError(
          "the coordinator at {} has another certificate than QUARRY_CA, or one for other names; "
          "use its own {}, and a name given to `quarry certify`",
          address_, kCertificateFile);
    }
    throw Unavailable(
        std::format("no coordinator answers at {}; is `quarry coordinator` running?", address_));
  }

  Home home_;
  std::string given_;
  std::string address_;
  std::string token_;
  std::optional<double> drain_end_;
  std::unique_ptr<Stub> stub_;
};

Client::Client(Home home, std::string address)
    : connection_(std::make_unique<Connection>(std::move(home), std::move(address))) {}

Client::Client(const Client& other) : connection_(other.connection_->Copy()) {}

Client::~Client() = default;

void Client::SetDrain(double seconds) { connection_->drain_seconds = seconds; }

proto::Paths Client::Offer(const proto::Paths& paths) {
  return connection_->Call(&Stub::AsyncOffer, paths, /*may_drop=*/true);
}

proto::RunStatus Client::Submit(const proto::SubmitRequest& request) {
  return connection_->Call(&Stub::AsyncSubmit, request, /*may_drop=*/true, kPlanLimit);
}

proto::RunStatus Client::Resume(const proto::SubmitRequest& request) {
  return connection_->Call(&Stub::AsyncResume, request, /*may_drop=*/true, kPlanLimit);
}

proto::Recipe Client::GetRecipe(const std::string& id) {
  return connection_->Call(&Stub::AsyncGetRecipe, Id(id), /*may_drop=*/true);
}

proto::Trace Client::GetTrace(const std::string& id) {
  return connection_->Call(&Stub::AsyncGetTrace, Id(id), /*may_drop=*/true);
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

proto::WatchList Client::ListWatches() {
  return connection_->Call(&Stub::AsyncListWatches, proto::Nothing(), /*may_drop=*/true);
}

proto::WatchStatus Client::AddWatch(const proto::Watch& watch) {
  return connection_->Call(&Stub::AsyncAddWatch, watch, /*may_drop=*/true, kPlanLimit);
}

void Client::RemoveWatch(const std::string& name) {
  proto::WatchName request;
  request.set_name(name);
  connection_->Call(&Stub::AsyncRemoveWatch, request, /*may_drop=*/true, kPlanLimit);
}

proto::WatchList Client::PassNow(const proto::PassRequest& request) {
  return connection_->Call(&Stub::AsyncPassNow, request, /*may_drop=*/true, kPlanLimit);
}

proto::CollectReply Client::Collect(const proto::CollectRequest& request) {
  return connection_->Call(&Stub::AsyncCollect, request, /*may_drop=*/true, kPlanLimit);
}

proto::Backup Client::Dump() {
  return connection_->Call(&Stub::AsyncDump, proto::Nothing(), /*may_drop=*/true, kPlanLimit);
}

void Client::Ping() {
  connection_->Call(&Stub::AsyncPing, proto::Nothing(), /*may_drop=*/true, kBeatLimit);
}

std::string Client::ReadBlob(const proto::Blob& blob, uint64_t offset) {
  proto::ReadBlobRequest request;
  *request.mutable_blob() = blob;
  request.set_offset(offset);
  try {
    return std::move(
        *connection_->Call(&Stub::AsyncReadBlob, request, /*may_drop=*/true).mutable_data());
  } catch (const Missing&) {
    throw DamagedBlob(blob);
  }
}

std::string Client::ReadSource(const std::string& key, const std::string& digest, uint64_t offset,
                               bool from_hub) {
  proto::ReadSourceRequest request;
  request.set_key(key);
  request.set_digest(digest);
  request.set_offset(offset);
  const milliseconds limit = from_hub ? kHubLimit : kCallLimit;
  return std::move(
      *connection_->Call(&Stub::AsyncReadSource, request, /*may_drop=*/true, limit).mutable_data());
}

void Client::CheckBlob(const proto::Blob& blob) {
  constexpr uint64_t kLeastBytesPerMillisecond = 10'000;
  connection_->Call(&Stub::AsyncCheckBlob, blob, /*may_drop=*/true,
                    kCallLimit + milliseconds(blob.size() / kLeastBytesPerMillisecond));
}

void Client::WriteBlob(const fs::path& path, const proto::Blob& blob, bool is_upload,
                       const Persister& persist) {
  const File file = File::Open(path);
  proto::WriteBlobRequest request;
  request.set_transfer(RandomHex(16));
  *request.mutable_blob() = blob;
  request.set_is_upload(is_upload);
  const auto read = [&](uint64_t offset, std::string& data) {
    data.resize(std::min(kChunkBytes, blob.size() - offset));
    file.Read(offset, std::as_writable_bytes(std::span(data)));
  };
  std::string ahead;  // The chunk after the one in flight, read meanwhile.
  std::future<void> reading;
  for (proto::WriteBlobReply reply; !reply.complete();) {
    std::string& data = *request.mutable_data();
    if (reading.valid()) reading.get();
    if (!data.empty() && reply.offset() == request.offset() + data.size())
      data.swap(ahead);
    else
      read(reply.offset(), data);
    request.set_offset(reply.offset());
    const uint64_t next = reply.offset() + data.size();
    reading = std::async(next < blob.size() ? std::launch::async : std::launch::deferred, read,
                         next, std::ref(ahead));
    persist([&] { reply = connection_->Call(&Stub::AsyncWriteBlob, request, /*may_drop=*/false); });
  }
}

proto::ClaimReply Client::Claim(const proto::ClaimRequest& request) {
  return connection_->Call(&Stub::AsyncClaim, request, /*may_drop=*/true, 2 * kBeatLimit);
}

bool Client::Heartbeat(const proto::Assignment& assignment, const proto::Progress& progress) {
  proto::HeartbeatRequest request;
  request.set_key(assignment.job().key());
  request.set_token(assignment.token());
  *request.mutable_progress() = progress;
  return connection_->Call(&Stub::AsyncHeartbeat, request, /*may_drop=*/false, kBeatLimit)
      .accepted();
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
