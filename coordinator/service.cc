#include "coordinator/service.h"

#include <algorithm>

#include "base/error.h"
#include "coordinator/collect.h"
#include "coordinator/plan/planner.h"
#include "coordinator/replanner.h"
#include "coordinator/report.h"
#include "hub/dataset_pieces.h"
#include "recipe/recipe.h"

namespace quarry {
namespace {

using enum Role;

constexpr size_t kLongestName = 256;
constexpr double kLongestWatch = 1;

void CheckDigests(const proto::JobResult& result) {
  for (const auto& [name, blob] : result.files()) BlobName(blob);
  for (const auto& [key, made] : result.by_products()) CheckDigests(made);
}

// An InputError unless the plan's outputs are those that the run made, and still stored.
void RequireOutputs(const Scheduler& scheduler, const proto::RunStatus& run,
                    const proto::Plan& plan) {
  for (const proto::PlannedOutput& planned : plan.outputs()) {
    const proto::JobResult* stored = scheduler.FindResult(planned.assemble_key());
    const auto is_it = [&](const proto::FinishedOutput& made) {
      return std::ranges::all_of(made.files(), [&](const auto& file) {
        const auto found = stored->files().find(file.first);
        return found != stored->files().end() && found->second.digest() == file.second.digest();
      });
    };
    if (stored != nullptr && (run.outputs().empty() || std::ranges::any_of(run.outputs(), is_it)))
      continue;
    throw InputError(
        "run {} has no output '{}' to publish: it did not finish, its files were freed, or its "
        "model, its settings or Quarry have changed since; add 'publish' to its recipe and run "
        "that",
        run.id(), planned.name());
  }
}

grpc::Status ToStatus(const std::exception_ptr& thrown) {
  if (!thrown) return grpc::Status::OK;
  try {
    std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    return {grpc::INVALID_ARGUMENT, error.what()};
  } catch (const Unavailable& error) {
    return {grpc::ABORTED, error.what()};
  } catch (const DamagedBlob& error) {
    return {grpc::NOT_FOUND, error.what()};
  } catch (const std::exception& error) {
    return {grpc::INTERNAL, error.what()};
  }
}

}  // namespace

grpc::Status Service::Serve(const grpc::ServerContextBase& context, Roles roles,
                            const std::function<void(Role)>& handle) const {
  const auto given = context.client_metadata().find("authorization");
  const std::optional<Role> role =
      given == context.client_metadata().end()
          ? std::nullopt
          : b_.access.RoleOf({given->second.data(), given->second.size()});
  if (!role) {
    return {grpc::UNAUTHENTICATED,
            "the coordinator refused the token; use its QUARRY_HOME, or set QUARRY_TOKEN_FILE to a "
            "token that `quarry certify` wrote for it"};
  }
  if (*role != kOperator && std::ranges::count(roles, *role) == 0) {
    constexpr std::array kNames = {"the operator's", "a submitter's", "a worker's", "a monitor's"};
    const Role needed = std::empty(roles) ? kOperator : *roles.begin();
    return {grpc::PERMISSION_DENIED, std::format("this is {} token, but that takes {}",
                                                 kNames.at(static_cast<size_t>(*role)),
                                                 kNames.at(static_cast<size_t>(needed)))};
  }
  try {
    handle(*role);
    return Status::OK;
  } catch (const std::exception&) {
    return ToStatus(std::current_exception());
  }
}

Service::Reactor* Service::ServeWorker(Callback& context, Desk::Request request) const {
  Reactor* reactor = context.DefaultReactor();
  request.answer = [reactor](const std::exception_ptr& error) { reactor->Finish(ToStatus(error)); };
  const Status status = Serve(context, {kWorker}, [&](Role) { b_.desk.Post(std::move(request)); });
  if (!status.ok()) reactor->Finish(status);
  return reactor;
}

grpc::Status Service::Offer(Context* context, const proto::Paths* request, proto::Paths* reply) {
  return Serve(*context, {kSubmitter}, [&](Role role) {
    for (const auto& [path, stamp] : request->stamps()) {
      if (stamp.empty()) continue;
      const bool is_here =
          b_.access.MayRead(role, path) && fs::exists(path) && FileStamp(path) == stamp;
      if (!is_here) (*reply->mutable_stamps())[path] = stamp;
    }
  });
}

proto::Plan Service::Plan(const proto::SubmitRequest& request, Role role,
                          proto::Recipe earlier) const {
  b_.access.CountPlan(role);
  proto::Recipe recipe = request.has_recipe() ? request.recipe() : earlier;
  const std::vector<std::string*> known = LocalPaths(earlier);
  for (std::string* path : LocalPaths(recipe)) {
    const auto upload = std::ranges::find(request.uploads(), *path, &proto::Upload::path);
    const auto is_it = [&](const std::string* own) { return *own == *path; };
    if (upload != request.uploads().end()) {
      *path = b_.uploads.Place(*upload);
    } else if (!b_.access.MayRead(role, *path) &&
               !(b_.uploads.Holds(*path) && std::ranges::any_of(known, is_it))) {
      throw InputError(
          "{} is neither on your machine nor under a folder that the coordinator's --allow-path "
          "lists",
          *path);
    }
  }
  b_.publisher.Authorize(recipe, role == kOperator);
  proto::Plan plan = MakePlan(recipe, b_.home);
  b_.publisher.Check(plan);
  return plan;
}

grpc::Status Service::Submit(Context* context, const proto::SubmitRequest* request,
                             proto::RunStatus* reply) {
  return Serve(*context, {kSubmitter}, [&](Role role) {
    const std::string& id = request->id();
    if (id.empty() || id.size() > kLongestName ||
        id.find_first_not_of("0123456789abcdef-") != std::string::npos) {
      throw InputError("a run id has only hex digits and dashes");
    }
    proto::Plan plan = Plan(*request, role, {});
    b_.desk.Call([&](Scheduler& scheduler) {
      if (scheduler.FindRun(id) == nullptr)
        scheduler.Start(id, std::move(plan), request->urgency());
      *reply = scheduler.Status(id);
    });
  });
}

grpc::Status Service::Resume(Context* context, const proto::SubmitRequest* request,
                             proto::RunStatus* reply) {
  return Serve(*context, {kSubmitter}, [&](Role role) {
    proto::RunRecord record;
    b_.desk.Call([&](Scheduler& scheduler) { record = scheduler.GetRun(request->id()); });
    if (record.status().state() == proto::RunStatus::RUNNING &&
        (request->has_recipe() || request->has_urgency())) {
      throw InputError("run {} is running, and so cannot be changed; cancel it first",
                       request->id());
    }
    proto::Plan plan = Plan(*request, role, record.recipe());
    if (request->keep_outputs()) plan = FollowingPlan(std::move(plan), b_.desk, b_.home);
    b_.desk.Call([&](Scheduler& scheduler) {
      if (request->keep_outputs()) RequireOutputs(scheduler, record.status(), plan);
      proto::Urgency urgency = record.urgency();
      urgency.MergeFrom(request->urgency());
      scheduler.Start(request->id(), std::move(plan), urgency);
      *reply = scheduler.Status(request->id());
    });
  });
}

grpc::Status Service::GetRecipe(Context* context, const proto::RunId* request,
                                proto::Recipe* reply) {
  return Serve(*context, {kSubmitter}, [&](Role) {
    b_.desk.Call([&](Scheduler& scheduler) { *reply = scheduler.GetRun(request->id()).recipe(); });
  });
}

grpc::Status Service::GetTrace(Context* context, const proto::RunId* request, proto::Trace* reply) {
  return Serve(*context, {kSubmitter}, [&](Role) {
    b_.desk.Call([&](Scheduler& scheduler) { *reply = scheduler.Trace(request->id()); });
  });
}

grpc::Status Service::Cancel(Context* context, const proto::RunId* request,
                             proto::RunStatus* reply) {
  return Serve(*context, {kSubmitter}, [&](Role) {
    b_.desk.Call([&](Scheduler& scheduler) {
      scheduler.Cancel(request->id());
      *reply = scheduler.Status(request->id());
    });
  });
}

grpc::Status Service::ListRuns(Context* context, const proto::Nothing* /*request*/,
                               proto::RunList* reply) {
  return Serve(*context, {kSubmitter}, [&](Role) {
    b_.desk.Call([&](Scheduler& scheduler) {
      for (const std::string& id : scheduler.RunIds()) *reply->add_runs() = scheduler.Status(id);
    });
  });
}

grpc::Status Service::Watch(Context* context, const proto::WatchRequest* request,
                            proto::WatchReply* reply) {
  return Serve(*context, {kSubmitter}, [&](Role) {
    const std::string& id = request->id();
    const auto report = [&](Scheduler& scheduler, bool is_last) {
      if (!is_last && !HasEnded(scheduler.GetRun(id).status())) return false;
      *reply->mutable_status() = scheduler.Status(id);
      for (std::string& line : scheduler.Log(id, request->log_lines()))
        reply->add_log(std::move(line));
      return true;
    };
    b_.desk.Await(report, std::min(kLongestWatch, request->wait_ms() / 1000.0));
  });
}

grpc::Status Service::ListWatches(Context* context, const proto::Nothing* /*request*/,
                                  proto::WatchList* reply) {
  return Serve(*context, {kSubmitter}, [&](Role) { *reply = b_.watcher.List(); });
}

grpc::Status Service::ReadBlob(Context* context, const proto::ReadBlobRequest* request,
                               proto::Chunk* reply) {
  return Serve(*context, {kSubmitter, kWorker},
               [&](Role) { reply->set_data(b_.store.Read(request->blob(), request->offset())); });
}

grpc::Status Service::WriteBlob(Context* context, const proto::WriteBlobRequest* request,
                                proto::WriteBlobReply* reply) {
  return Serve(*context, {request->is_upload() ? kSubmitter : kWorker}, [&](Role) {
    Receiver* receiver = request->is_upload() ? &b_.uploads.receiver() : b_.receiver;
    if (receiver == nullptr)
      throw std::runtime_error("workers of this coordinator write to its store themselves");
    *reply = receiver->Write(*request);
  });
}

grpc::Status Service::CheckBlob(Context* context, const proto::Blob* request,
                                proto::Nothing* /*reply*/) {
  return Serve(*context, {kSubmitter, kWorker}, [&](Role) {
    if (!IsIntact(b_.store, *request))
      b_.desk.Call([&](Scheduler& scheduler) { scheduler.DropBlob(*request); });
  });
}

Service::Reactor* Service::Claim(Callback* context, const proto::ClaimRequest* request,
                                 proto::ClaimReply* reply) {
  const auto attempt = [=, this,
                        info = WorkerInfo{request->worker(), request->memory_bytes(),
                                          request->abilities(), request->gpu()}](
                           Scheduler& scheduler, bool is_last) {
    if (info.abilities.empty())
      throw InputError("this worker is older than its coordinator; upgrade it");
    if (info.name.size() > kLongestName)
      throw InputError("a worker's name may have {} bytes", kLongestName);
    // A job given to a worker that has gone would sit idle until its lease ran out.
    if (context->IsCancelled()) return true;
    std::optional<proto::Assignment> assignment = scheduler.Claim(info);
    if (!assignment) return is_last;
    if (b_.receiver == nullptr) assignment->set_store(b_.store.location());
    *reply->mutable_assignment() = std::move(*assignment);
    return true;
  };
  return ServeWorker(*context,
                     {.attempt = attempt, .patience = b_.claim_seconds, .wants_job = true});
}

Service::Reactor* Service::Heartbeat(Callback* context, const proto::HeartbeatRequest* request,
                                     proto::LeaseReply* reply) {
  return ServeWorker(*context, {[=](Scheduler& scheduler, bool) {
    if (request->progress().has_saved_state()) BlobName(request->progress().saved_state());
    reply->set_accepted(scheduler.Heartbeat(request->key(), request->token(), request->progress()));
    return true;
  }});
}

Service::Reactor* Service::Finish(Callback* context, const proto::FinishRequest* request,
                                  proto::LeaseReply* reply) {
  return ServeWorker(*context, {[=](Scheduler& scheduler, bool) {
    CheckDigests(request->outcome().result());
    reply->set_accepted(scheduler.Finish(request->key(), request->token(), request->outcome()));
    return true;
  }});
}

grpc::Status Service::ReadSource(Context* context, const proto::ReadSourceRequest* request,
                                 proto::Chunk* reply) {
  return Serve(*context, {kWorker}, [&](Role) {
    proto::SourceFile source;
    b_.desk.Call([&](Scheduler& scheduler) {
      const proto::Job* job = scheduler.FindPending(request->key());
      if (job == nullptr) throw std::runtime_error("no run needs that job any more");
      const auto found =
          std::ranges::find(job->sources(), request->digest(), &proto::SourceFile::digest);
      if (found == job->sources().end()) throw std::runtime_error("the job has no such source");
      source = *found;
    });
    if (IsReadInPieces(source)) return reply->set_data(ReadPiece(source, request->offset()));
    // The worker finds out if the file has changed or gone, as it gets other bytes.
    if (!fs::exists(source.path())) return;
    const File file = File::Open(source.path());
    const uint64_t offset = std::min(request->offset(), file.size());
    reply->set_data(file.ReadString(offset, std::min(kChunkBytes, file.size() - offset)));
  });
}

grpc::Status Service::AddWatch(Context* context, const proto::Watch* request,
                               proto::WatchStatus* reply) {
  return Serve(*context, {}, [&](Role) { *reply = b_.watcher.Add(*request, /*asks_hub=*/true); });
}

grpc::Status Service::RemoveWatch(Context* context, const proto::WatchName* request,
                                  proto::Nothing* /*reply*/) {
  return Serve(*context, {}, [&](Role) { b_.watcher.Remove(request->name()); });
}

grpc::Status Service::PassNow(Context* context, const proto::PassRequest* request,
                              proto::WatchList* reply) {
  return Serve(*context, {}, [&](Role) {
    if (b_.is_private && !request->dry_run())
      throw InputError(
          "a watch's runs need a coordinator; start `quarry coordinator`, or add --dry-run");
    *reply = b_.watcher.PassNow(*request);
  });
}

grpc::Status Service::Collect(Context* context, const proto::CollectRequest* request,
                              proto::CollectReply* reply) {
  return Serve(*context, {},
               [&](Role) { *reply = quarry::Collect(*request, b_.desk, b_.store, b_.uploads); });
}

grpc::Status Service::Dump(Context* context, const proto::Nothing* /*request*/,
                           proto::Backup* reply) {
  return Serve(*context, {}, [&](Role) {
    b_.desk.Call([&](Scheduler& scheduler) { *reply = scheduler.Dump(); });
  });
}

grpc::Status Service::Ping(Context* context, const proto::Nothing* /*request*/,
                           proto::Nothing* /*reply*/) {
  return Serve(*context, {kSubmitter, kWorker, kMonitor},
               [&](Role) { b_.desk.Call([](Scheduler&) {}); });
}

}  // namespace quarry
