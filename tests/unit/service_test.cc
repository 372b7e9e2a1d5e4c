// What a real coordinator refuses of a client that the commands would never be.

#include <gmock/gmock.h>

#include "base/digest.h"
#include "coordinator/coordinator.h"
#include "recipe/recipe.h"
#include "rpc/client.h"
#include "rpc/secrets.h"
#include "store/blob_store.h"
#include "tests/unit/plans.h"

namespace quarry {
namespace {

using testing::HasSubstr;

template <typename Error>
auto Refuses(const char* words) {
  return testing::ThrowsMessage<Error>(HasSubstr(words));
}

Home HomeIn(const fs::path& folder) {
  setenv("QUARRY_HOME", (folder / "home").c_str(), /*replace=*/1);
  return {};
}

class Serving : public testing::Test {
 protected:
  Serving() {
    MakeSecrets(home_.secrets(), std::vector<std::string>{"localhost"});
    fs::create_directories(allowed_ / "model");
    coordinator_ = std::make_unique<Coordinator>(
        home_, CoordinatorOptions{
                   .listen = "127.0.0.1:0", .secrets = home_.secrets(), .roots = {allowed_}});
  }
  ~Serving() override { unsetenv("QUARRY_TOKEN_FILE"); }

  // The token is read at its first call.
  Client As(const char* token_file) const {
    setenv("QUARRY_TOKEN_FILE", (home_.secrets() / token_file).c_str(), /*replace=*/1);
    return {home_, coordinator_->address()};
  }

  proto::Blob Send(Client& client, const std::string& bytes, const std::string& announced,
                   bool is_upload) const {
    proto::Blob blob;
    blob.set_digest(Hasher().Update(announced).Finish());
    blob.set_size(announced.size());
    WriteFile(folder_.path() / "file", bytes);
    client.WriteBlob(folder_.path() / "file", blob, is_upload, [](const auto& call) { call(); });
    return blob;
  }

  static proto::SubmitRequest Naming(const fs::path& model) {
    proto::SubmitRequest request;
    request.set_id("1");
    request.mutable_recipe()->set_model(model.string());
    return request;
  }

  TempFolder folder_;
  fs::path allowed_ = folder_.path() / "allowed";
  Home home_ = HomeIn(folder_.path());
  std::optional<File> lock_ = home_.TryLock();
  std::unique_ptr<Coordinator> coordinator_;
};

TEST_F(Serving, EachRoleHasOnlyItsOwnCalls) {
  Client worker = As(kWorkerTokenFile);
  EXPECT_THAT([&] { worker.ListRuns(); }, Refuses<InputError>("takes a submitter's"));
  EXPECT_THAT([&] { worker.Submit(Naming("/")); }, Refuses<InputError>("takes a submitter's"));
  EXPECT_THAT([&] { Send(worker, "a", "a", true); }, Refuses<InputError>("takes a submitter's"));
  EXPECT_THAT([&] { worker.Dump(); }, Refuses<InputError>("takes the operator's"));
  Client submitter = As(kSubmitterTokenFile);
  EXPECT_THAT([&] { submitter.Claim({}); }, Refuses<InputError>("takes a worker's"));
  EXPECT_THAT([&] { submitter.Finish({}, {}); }, Refuses<InputError>("takes a worker's"));
  EXPECT_THAT([&] { submitter.ReadSource("", "", 0); }, Refuses<InputError>("takes a worker's"));
  EXPECT_THAT([&] { Send(submitter, "a", "a", false); }, Refuses<InputError>("takes a worker's"));
  EXPECT_THAT([&] { submitter.Collect({}); }, Refuses<InputError>("takes the operator's"));
  Client monitor = As(kMonitorTokenFile);
  monitor.Ping();
  EXPECT_THAT([&] { monitor.ReadBlob({}, 0); }, Refuses<InputError>("a monitor's token"));
}

TEST_F(Serving, AStaleLeaseIsRefused) {
  coordinator_->Call([](Scheduler& scheduler) {
    proto::Plan plan = ChainPlan(1);
    for (proto::Job& job : *plan.mutable_jobs()) job.add_abilities("chain");
    scheduler.Start("a", plan);
  });
  Client worker = As(kWorkerTokenFile);
  proto::ClaimRequest claim;
  claim.set_worker("w");
  EXPECT_THAT([&] { worker.Claim(claim); }, Refuses<InputError>("upgrade it"));
  claim.set_abilities(" chain ");
  const proto::Assignment stale = worker.Claim(claim).assignment();
  coordinator_->Call([](Scheduler& scheduler) { scheduler.LoseWorker("w"); });
  const proto::Assignment fresh = worker.Claim(claim).assignment();
  proto::Outcome done;
  done.mutable_result();
  EXPECT_FALSE(worker.Heartbeat(stale, {}));
  EXPECT_FALSE(worker.Finish(stale, done));
  EXPECT_TRUE(worker.Finish(fresh, done));
}

TEST_F(Serving, NoPathOrNameLeadsOut) {
  Client submitter = As(kSubmitterTokenFile);
  const auto refused = Refuses<InputError>("--allow-path");
  EXPECT_THAT([&] { submitter.Submit(Naming(allowed_ / "model")); },
              Refuses<InputError>("no config.json"));
  EXPECT_THAT([&] { submitter.Submit(Naming(allowed_ / ".." / "home")); }, refused);
  EXPECT_THAT([&] { submitter.Submit(Naming(allowed_.string() + "-not")); }, refused);
  proto::SubmitRequest request = Naming(allowed_ / "model");
  request.mutable_recipe()->mutable_eval()->set_data("home/token");
  EXPECT_THAT([&] { submitter.Submit(request); }, refused);
  fs::create_symlink(home_.root() / "token", allowed_ / "model" / "config.json");
  EXPECT_THAT([&] { submitter.Submit(Naming(allowed_ / "model")); }, refused);

  request = Naming("/mine");
  proto::Upload& upload = *request.add_uploads();
  upload.set_path("/mine");
  (*upload.mutable_files())["../../../token"] = Send(submitter, "a", "a", true);
  EXPECT_THAT([&] { submitter.Submit(request); }, Refuses<InputError>("leaves its folder"));
  proto::Blob outside;
  outside.set_digest("../../token");
  EXPECT_THAT([&] { submitter.ReadBlob(outside, 0); }, Refuses<InputError>("64 hex digits"));
}

TEST_F(Serving, ABlobIsTakenOnlyWithItsOwnBytes) {
  Client worker = As(kWorkerTokenFile);
  const std::string bytes(2 * kChunkBytes + 1, 'a');
  EXPECT_THAT([&] { Send(worker, bytes, bytes.substr(1) + "b", false); },
              Refuses<std::runtime_error>("not those of their digest"));
  EXPECT_THAT(BlobStore(home_.store()).ListOlder(0), testing::IsEmpty());
  EXPECT_EQ(worker.ReadBlob(Send(worker, bytes, bytes, false), 2 * kChunkBytes), "a");
  EXPECT_TRUE(BlobStore(home_.store()).Has(Send(worker, "", "", false)));
}

TEST_F(Serving, MessagesAndPlansAreLimited) {
  Client submitter = As(kSubmitterTokenFile);
  EXPECT_THAT([&] { submitter.Submit(Naming(std::string(5 << 20, 'a'))); },
              Refuses<std::runtime_error>("larger than max"));
  int plans = 0;
  const auto flood = [&] {
    for (; plans < 1000; ++plans) {
      try {
        submitter.Submit(Naming("/"));
      } catch (const InputError&) {
        continue;
      }
    }
  };
  EXPECT_THAT(flood, Refuses<Unavailable>("one run a second"));
  EXPECT_GE(plans, 60);
}

TEST(ChangeRecipe, KeepsAllButTheSettings) {
  const TempFolder folder;
  WriteFile(folder.path() / "recipe",
            R"({model: owner/name, seed: 3, eval: false, calibration: {data: text},
      quantize: {chain: all, symmetric: false, skip: ["*.a", {layers: b, optional: true}]},
      outputs: [gptq, {format: mlc, stop_token_ids: [0, 2], quantize: {skip: []}}]})");
  const std::vector<std::string> settings = {"quantize.iterations=0", "outputs.0.name=x"};
  EXPECT_EQ(ChangeRecipe(LoadRecipe(folder.path() / "recipe", {}), settings).SerializeAsString(),
            LoadRecipe(folder.path() / "recipe", settings).SerializeAsString());
}

}  // namespace
}  // namespace quarry
