#include "coordinator/uploads.h"

#include <algorithm>

#include "base/digest.h"
#include "base/error.h"
#include "hub/client.h"

namespace quarry {

fs::path Uploads::Place(const proto::Upload& upload) {
  const std::scoped_lock lock(mutex_);
  // The last name stays, as it shows in reports and tells a data file's kind.
  fs::path own = fs::path(upload.path()).filename();
  if (!IsSafePath(own) || own == ".") own = "model";
  std::map<fs::path, proto::Blob> files;
  for (const auto& [name, blob] : upload.files()) {
    if (!name.empty() && !IsSafePath(name))
      throw InputError("the uploaded name '{}' leaves its folder", name);
    if (!store_.Has(blob))
      throw InputError("a file of {} has not been uploaded; submit again", upload.path());
    files[name.empty() ? own : own / name] = blob;
  }
  Hasher hasher;
  for (const auto& [name, blob] : files) hasher.Update(blob.digest()).Update(name.string() + '\0');
  const fs::path folder = store_.root() / "named" / hasher.Finish();
  if (!fs::exists(folder)) {
    const Scratch scratch(store_.scratch_root());
    const fs::path fresh = scratch.path() / "new";
    fs::create_directories(fresh);
    for (const auto& [name, blob] : files) {
      fs::create_directories((fresh / name).parent_path());
      fs::create_symlink(store_.Path(blob), fresh / name);
    }
    fs::create_directories(folder.parent_path());
    RenameDurably(fresh, folder);
  }
  fs::last_write_time(folder, fs::file_time_type::clock::now());
  return folder / own;
}

uint64_t Uploads::Collect(const std::set<std::string>& used, double seconds) {
  const std::scoped_lock lock(mutex_);
  fs::create_directories(store_.root() / "named");
  std::set<std::string> linked;
  for (const fs::directory_entry& folder : fs::directory_iterator(store_.root() / "named")) {
    const auto needs = [&](const std::string& path) {
      return path.starts_with(folder.path().string());
    };
    if (FileAge(folder) >= seconds && std::ranges::none_of(used, needs)) {
      fs::remove_all(folder);
      continue;
    }
    for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
      if (entry.is_symlink()) linked.insert(fs::read_symlink(entry).filename());
    }
  }
  uint64_t freed = 0;
  for (const proto::Blob& blob : store_.ListOlder(seconds)) {
    if (linked.contains(blob.digest())) continue;
    store_.Remove(blob);
    freed += blob.size();
  }
  return freed;
}

}  // namespace quarry
