#include "coordinator/service.h"

#include <openssl/crypto.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "base/error.h"
#include "coordinator/plan/planner.h"

namespace quarry {
namespace {

constexpr std::chrono::milliseconds kLongestWait(1000);
constexpr uint64_t kChunkBytes = 2 << 20;

template <typename Work>
void StopOnLedgerError(const Work& work) {
  try {
    work();
  } catch (const LedgerError& error) {
    std::cerr << "quarry: " << error.what() << "; mend that and start again to go on\n";
    std::_Exit(1);
  }
}

}  // namespace

Service::Service(Scheduler& scheduler, const BlobStore& store, fs::path home, std::string token)
    : scheduler_(scheduler),
      store_(store),
      home_(std::move(home)),
      authorization_("Bearer " + std::move(token)) {}

void Service::Change(const std::function<void(Scheduler&)>& change) {
  const std::scoped_lock lock(mutex_);
  StopOnLedgerError([&] { change(scheduler_); });
  changed_.notify_all();
}

void Service::Stop() {
  Change([&](Scheduler&) { stopping_ = true; });
}

void Service::Await(std::chrono::milliseconds limit, const std::function<bool()>& done) {
  std::unique_lock lock(mutex_);
  StopOnLedgerError([&] {
    changed_.wait_for(lock, std::min(limit, kLongestWait), [&] { return stopping_ || done(); });
  });
}

grpc::Status Service::Serve(const Context& context, const std::function<void()>& handle) const {
  const auto given = context.client_metadata().find("authorization");
  if (given == context.client_metadata().end() || given->second.size() != authorization_.size() ||
      CRYPTO_memcmp(given->second.data(), authorization_.data(), authorization_.size()) != 0) {
    return {grpc::UNAUTHENTICATED,
            "the coordinator refused the token; use its QUARRY_HOME, or set QUARRY_TOKEN to the "
            "content of the file 'token' there"};
  }
  try {
    handle();
    return Status::OK;
  } catch (const InputError& error) {
    return {grpc::INVALID_ARGUMENT, error.what()};
  } catch (const std::exception& error) {
    return {grpc::INTERNAL, error.what()};
  }
}

grpc::Status Service::Submit(Context* context, const proto::SubmitRequest* request,
                             proto::RunStatus* reply) {
  return Serve(*context, [&] {
    const std::string& id = request->id();
    if (id.empty() || id.find_first_not_of("0123456789abcdef-") != std::string::npos) {
      throw InputError("a run id has only hex digits and dashes");
    }
    const proto::Plan plan = MakePlan(request->recipe(), home_);
    Change([&](Scheduler& scheduler) {
      if (scheduler.FindRun(id) == nullptr) scheduler.Start(id, plan);
      *reply = scheduler.Status(id);
    });
  });
}

grpc::Status Service::Resume(Context* context, const proto::RunId* request,
                             proto::RunStatus* reply) {
  return Serve(*context, [&] {
    proto::Recipe recipe;
    Change([&](Scheduler& scheduler) { recipe = scheduler.GetRun(request->id()).recipe(); });
    const proto::Plan plan = MakePlan(recipe, home_);
    Change([&](Scheduler& scheduler) {
      scheduler.Start(request->id(), plan);
      *reply = scheduler.Status(request->id());
    });
  });
}

grpc::Status Service::Cancel(Context* context, const proto::RunId* request,
                             proto::RunStatus* reply) {
  return Serve(*context, [&] {
    Change([&](Scheduler& scheduler) {
      scheduler.Cancel(request->id());
      *reply = scheduler.Status(request->id());
    });
  });
}

grpc::Status Service::ListRuns(Context* context, const proto::Nothing* /*request*/,
                               proto::RunList* reply) {
  return Serve(*context, [&] {
    const std::scoped_lock lock(mutex_);
    for (const std::string& id : scheduler_.RunIds()) *reply->add_runs() = scheduler_.Status(id);
  });
}

grpc::Status Service::Watch(Context* context, const proto::WatchRequest* request,
                            proto::WatchReply* reply) {
  return Serve(*context, [&] {
    Await(std::chrono::milliseconds(request->wait_ms()), [&] {
      return scheduler_.GetRun(request->id()).status().state() != proto::RunStatus::RUNNING;
    });
    const std::scoped_lock lock(mutex_);
    *reply->mutable_status() = scheduler_.Status(request->id());
    for (const std::string& line : scheduler_.Log(request->id(), request->log_lines())) {
      reply->add_log(line);
    }
  });
}

grpc::Status Service::ReadBlob(Context* context, const proto::ReadBlobRequest* request,
                               proto::Chunk* reply) {
  return Serve(*context, [&] {
    const proto::Blob& blob = request->blob();
    if (!store_.Has(blob) || request->offset() > blob.size()) {
      throw std::runtime_error("a file is missing from the store; resume the run to make it again");
    }
    const uint64_t count = std::min(kChunkBytes, blob.size() - request->offset());
    reply->set_data(File::Open(store_.Path(blob)).ReadString(request->offset(), count));
  });
}

grpc::Status Service::Claim(Context* context, const proto::ClaimRequest* request,
                            proto::ClaimReply* reply) {
  return Serve(*context, [&] {
    Await(kLongestWait, [&] {
      // A job given to a worker that has gone would sit idle until its lease ran out.
      if (context->IsCancelled()) return true;
      std::optional<proto::Assignment> assignment =
          scheduler_.Claim(request->worker(), request->memory_bytes());
      if (assignment) *reply->mutable_assignment() = std::move(*assignment);
      return reply->has_assignment();
    });
  });
}

grpc::Status Service::Heartbeat(Context* context, const proto::HeartbeatRequest* request,
                                proto::LeaseReply* reply) {
  return Serve(*context, [&] {
    Change([&](Scheduler& scheduler) {
      reply->set_accepted(
          scheduler.Heartbeat(request->key(), request->token(), request->progress()));
    });
  });
}

grpc::Status Service::Finish(Context* context, const proto::FinishRequest* request,
                             proto::LeaseReply* reply) {
  return Serve(*context, [&] {
    Change([&](Scheduler& scheduler) {
      reply->set_accepted(scheduler.Finish(request->key(), request->token(), request->outcome()));
    });
  });
}

}  // namespace quarry
