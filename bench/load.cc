// Loads the coordinator of QUARRY_HOME, and prints its figures as JSON.
// load queue JOBS                     puts a run of empty jobs in its ledger, while it is stopped
// load work WORKERS JOB_SECONDS MOST  does up to MOST of them, each worker on its own connection
// load stream FILE                    sends the file as a blob, and reads it back beside it

#include <grpcpp/alarm.h>
#include <grpcpp/create_channel.h>

#include <algorithm>
#include <iostream>
#include <list>
#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "coordinator/scheduler.h"
#include "proto/service.grpc.pb.h"
#include "rpc/client.h"
#include "stages/abilities.h"
#include "stages/description.h"
#include "store/blob_store.h"
#include "store/blob_writer.h"

namespace quarry {
namespace {

using nlohmann::json;

void Queue(const Home& home, int jobs) {
  proto::Plan plan;
  proto::Job last;
  for (int i = 0; i <= jobs; ++i) {
    proto::Job& job = *plan.add_jobs() = i < jobs ? proto::Job() : last;
    job.set_key(Hasher().Update(std::to_string(i)).Finish());
    job.set_label(std::format("empty job {}", i));
    job.set_stage(kJoinStage.name);
    job.set_stage_version(kJoinStage.version);
    job.add_abilities(AbilitiesFor(job).front());
    last.add_after(job.key());
  }
  plan.add_outputs()->set_assemble_key(plan.jobs(jobs).key());
  const auto lock = home.TryLock();
  const auto ledger = OpenRocksLedger(home.ledger());
  const BlobStore store(home.store());
  Scheduler scheduler(*ledger, store, NowSeconds, {});
  scheduler.Start("0", std::move(plan));
  scheduler.Commit();
}

// All its workers share one thread.
class Crowd {
 public:
  Crowd(const Home& home, int workers, double job_seconds, size_t most)
      : token_("Bearer " + home.Token().value_or("")), job_seconds_(job_seconds), most_(most) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    for (int i = 0; i < workers; ++i) {
      const auto channel = grpc::CreateCustomChannel(home.AnnouncedAddress().value_or(""),
                                                     grpc::InsecureChannelCredentials(), arguments);
      if (!channel->WaitForConnected(In(10))) throw std::runtime_error("cannot connect");
      Member& member = members_.emplace_back(proto::Coordinator::NewStub(channel));
      member.claim.set_worker(std::format("worker {}", i));
      member.claim.set_abilities(WorkerAbilities());
    }
  }

  json Run() {
    const double start = NowSeconds();
    double along = 0;
    for (Member& member : members_)
      member.alarm.Set(&queue_, In(job_seconds_ * along++ / std::ssize(members_)), &member);
    void* tag = nullptr;
    bool ok = false;
    for (size_t left = members_.size(); left > 0 && queue_.Next(&tag, &ok);) {
      if (!Advance(*static_cast<Member*>(tag))) --left;
    }
    const double seconds = NowSeconds() - start;
    std::ranges::sort(waits_);
    return {{"jobs", completed_},
            {"seconds", seconds},
            {"median_claim", waits_.at(waits_.size() / 2)},
            {"p99_claim", waits_.at(waits_.size() * 99 / 100)}};
  }

 private:
  struct Member {
    std::unique_ptr<proto::Coordinator::Stub> stub;
    enum { kIdle, kClaiming, kWorking, kFinishing } state = kIdle;
    std::optional<grpc::ClientContext> context;
    grpc::Alarm alarm;
    grpc::Status status;
    proto::ClaimRequest claim;
    proto::ClaimReply claimed;
    proto::LeaseReply finished;
    double asked_at = 0;
  };

  static std::chrono::system_clock::time_point In(double seconds) {
    return std::chrono::system_clock::now() +
           std::chrono::microseconds(static_cast<int64_t>(1e6 * seconds));
  }

  grpc::ClientContext* NewContext(Member& member) const {
    member.context.emplace().AddMetadata("authorization", token_);
    return &*member.context;
  }

  // Returns false once the member has no more to do.
  bool Advance(Member& m) {
    if (!m.status.ok()) throw std::runtime_error(m.status.error_message());
    if (m.state == Member::kClaiming) {
      if (!m.claimed.has_assignment()) throw std::runtime_error("the jobs ran out");
      waits_.push_back(NowSeconds() - m.asked_at);
      m.state = Member::kWorking;
      if (job_seconds_ > 0) {
        m.alarm.Set(&queue_, In(job_seconds_), &m);
        return true;
      }
    }
    if (m.state == Member::kWorking) {
      proto::FinishRequest request;
      request.set_key(m.claimed.assignment().job().key());
      request.set_token(m.claimed.assignment().token());
      request.mutable_outcome()->mutable_result();
      m.state = Member::kFinishing;
      m.stub->AsyncFinish(NewContext(m), request, &queue_)->Finish(&m.finished, &m.status, &m);
      return true;
    }
    if (m.state == Member::kFinishing && m.finished.accepted()) ++completed_;
    if (claims_++ >= most_) return false;
    m.state = Member::kClaiming;
    m.asked_at = NowSeconds();
    m.stub->AsyncClaim(NewContext(m), m.claim, &queue_)->Finish(&m.claimed, &m.status, &m);
    return true;
  }

  std::string token_;
  double job_seconds_;
  size_t most_;
  grpc::CompletionQueue queue_;
  std::list<Member> members_;
  std::vector<double> waits_;
  size_t claims_ = 0;
  size_t completed_ = 0;
};

json Stream(const Home& home, const fs::path& file) {
  Client client(home, "");
  proto::Blob blob;
  blob.set_digest(Hasher().UpdateFromFile(file).Finish());
  blob.set_size(fs::file_size(file));
  const double start = NowSeconds();
  client.WriteBlob(file, blob, /*is_upload=*/false, Persist);
  const double sent = NowSeconds();
  BlobWriter writer(File::Create(file.string() + ".back"));
  writer.Receive(blob.size(), [&](uint64_t offset) { return client.ReadBlob(blob, offset); });
  if (writer.Finish() != blob.digest()) throw DamagedBlob(blob);
  return {{"up", blob.size() / (sent - start)}, {"down", blob.size() / (NowSeconds() - sent)}};
}

json Main(const std::vector<std::string>& words) {
  const Home home;
  if (words.at(1) == "stream") return Stream(home, words.at(2));
  if (words.at(1) == "work")
    return Crowd(home, std::stoi(words.at(2)), std::stod(words.at(3)), std::stoul(words.at(4)))
        .Run();
  Queue(home, std::stoi(words.at(2)));
  return {};
}

}  // namespace
}  // namespace quarry

int main(int argc, char** argv) {
  try {
    std::cout << quarry::Main({argv, argv + argc}) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "load: " << error.what() << '\n';
    return 1;
  }
}
