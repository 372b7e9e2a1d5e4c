#include "cli/upload.h"

#include <iostream>

#include "base/digest.h"
#include "base/interrupt.h"
#include "base/text.h"
#include "base/threads.h"
#include "cli/table.h"
#include "hub/source.h"
#include "model/checkpoint.h"
#include "recipe/recipe.h"
#include "stages/formats/format.h"

namespace quarry {
namespace {

// One empty name for a file.
std::vector<std::string> NamesIn(const std::string& path, bool is_quantized) {
  if (!fs::is_directory(path)) return {""};
  std::vector<std::string> names = OpenModel(path, DigestMemo(std::nullopt))->Names();
  if (is_quantized) {
    std::set<std::string> notes;
    const auto read = [&](const std::string& name) { return ReadFile(path / fs::path(name)); };
    return RecognizeFolder({path, names, read}, notes).second.files;
  }
  std::erase_if(names, [](const std::string& name) {
    const bool is_weights =
        name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json");
    // The card states the licence.
    return !IsSideFile(name) && name != "README.md" && (!is_weights || name.contains('/'));
  });
  return names;
}

proto::Upload Send(Client& client, const std::string& path, bool is_quantized) {
  const std::vector<std::string> names = NamesIn(path, is_quantized);
  const auto file = [&](size_t i) {
    return names[i].empty() ? fs::path(path) : path / fs::path(names[i]);
  };
  std::vector<proto::Blob> blobs(names.size());
  ForEachOnCores(names.size(), [&](size_t i) {
    blobs[i].set_size(fs::file_size(file(i)));
    blobs[i].set_digest(Hasher().UpdateFromFile(file(i)).Finish());
  });
  uint64_t bytes = 0;
  for (const proto::Blob& blob : blobs) bytes += blob.size();
  std::cerr << std::format("quarry: uploading {} ({})\n", Printable(path), FormatBytes(bytes));

  proto::Upload upload;
  upload.set_path(path);
  for (size_t i = 0; i < names.size(); ++i) {
    client.WriteBlob(file(i), blobs[i], /*is_upload=*/true, [](const auto& step) {
      if (!Persist(step)) throw Interruption();
    });
    (*upload.mutable_files())[names[i]] = blobs[i];
  }
  return upload;
}

}  // namespace

void UploadFiles(Client& client, proto::SubmitRequest& request) {
  proto::Paths offered;
  for (const std::string* path : LocalPaths(*request.mutable_recipe())) {
    std::error_code unseen;
    (*offered.mutable_stamps())[*path] = fs::exists(*path, unseen) ? FileStamp(*path) : "";
  }
  const proto::Paths wanted = client.Offer(offered);
  for (const auto& [path, stamp] : offered.stamps()) {
    if (wanted.stamps().contains(path))
      *request.add_uploads() =
          Send(client, path, std::ranges::count(request.recipe().compare(), path) > 0);
  }
}

}  // namespace quarry
