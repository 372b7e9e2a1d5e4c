// hub_probe check JSON            raises what publishing would
// hub_probe publish JSON          uploads JSON's "folder", and prints the URL
// hub_probe models AUTHOR         prints the author's models
// hub_probe fetch ID              downloads a whole model into the cache
// hub_probe post URL BODY         prints the status
// The keys of JSON are the fields of HubTarget and HubUpload. An InputError gives status 2.

#include <iostream>
#include <nlohmann/json.hpp>

#include "base/clock.h"
#include "base/interrupt.h"
#include "base/threads.h"
#include "hub/cache.h"
#include "hub/catalog.h"
#include "hub/http.h"
#include "hub/publish.h"

namespace quarry {
namespace {

using nlohmann::json;

HubTarget Target(const json& given) {
  const std::string others = given.value("others", "refuse");
  return {.endpoint = HubEndpoint(),
          .id = given.at("id"),
          .dataset = given.value("dataset", false),
          .token = HubToken().value_or(""),
          .is_private = given.value("is_private", true),
          .branch = given.value("branch", "main"),
          .pull_request = given.value("pull_request", false),
          .subject = given.value("subject", "org/source"),
          .others = others == "keep"     ? HubTarget::Others::kKeep
                    : others == "remove" ? HubTarget::Others::kRemove
                                         : HubTarget::Others::kRefuse,
          .settle_seconds = given.value("settle_seconds", HubTarget().settle_seconds)};
}

std::string PublishFolder(const json& given) {
  const fs::path folder = given.at("folder").get<std::string>();
  const json digests = given.value("digests", json::object());
  HubUpload upload{.summary = given.value("summary", "Upload"),
                   .identity = given.value("identity", "first")};
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    if (!entry.is_regular_file()) continue;
    const std::string path = entry.path().lexically_relative(folder);
    const auto file = std::make_shared<File>(File::Open(entry));
    const uint64_t size = file->size();
    upload.files.push_back({path, size, digests.value(path, ""), [file, size](uint64_t offset) {
                              return file->ReadString(offset,
                                                      std::min<uint64_t>(size - offset, 1 << 20));
                            }});
  }
  const double end = NowSeconds() + given.value("stop_after", 1e9);
  return Publish(Target(given), upload, given.at("state").get<std::string>(), [&](double fraction) {
    if (!(fraction >= 0 && fraction <= 1)) throw std::logic_error("a fraction out of range");
    if (NowSeconds() > end) throw std::runtime_error("no longer wanted");
  });
}

json Models(const std::string& author) {
  json models = json::array();
  for (const ListedModel& model : ListModels(author)) {
    models.push_back({{"id", model.revision.id()},
                      {"commit", model.revision.commit()},
                      {"created", model.created},
                      {"gated", model.gated},
                      {"weights", model.weights},
                      {"tags", model.tags},
                      {"may_download", MayDownload(model.revision)}});
  }
  return models;
}

void FetchAll(const std::string& id) {
  const proto::HubRevision revision = PinRevision(id, false, "main");
  std::vector<proto::SourceFile> files;
  for (const auto& [name, listed] : CachedListing(revision)) {
    proto::SourceFile& file = files.emplace_back();
    file.set_name(name);
    file.set_digest(listed.digest());
    file.set_size(listed.size);
    file.set_path(BlobPath(revision, listed));
  }
  // As many at once as a coordinator fetches.
  ForEachOnThreads(files.size(), 3, [&](size_t i) {
    Fetch(revision, files[i], DigestMemo(std::nullopt), [](double) {});
  });
}

void Run(const std::vector<std::string>& words) {
  const std::string& command = words.at(1);
  const std::string& argument = words.at(2);
  if (command == "check") return CheckTarget(Target(json::parse(argument)));
  if (command == "fetch") return FetchAll(argument);
  if (command == "publish") {
    std::cout << PublishFolder(json::parse(argument));
  } else if (command == "models") {
    std::cout << Models(argument);
  } else {
    std::cout << HttpSend({.url = argument,
                           .method = "POST",
                           .content_type = "application/json",
                           .body = words.at(3)})
                     .status;
  }
}

}  // namespace
}  // namespace quarry

int main(int count, char** words) try {
  quarry::CatchInterrupts();
  quarry::Run({words, words + count});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return dynamic_cast<const quarry::InputError*>(&error) != nullptr ? 2 : 1;
}
