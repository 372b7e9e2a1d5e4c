#include "hub/dataset.h"

#include <regex>

#include "base/error.h"
#include "hub/cache.h"
#include "hub/dataset_layout.h"
#include "hub/dataset_pieces.h"
#include "hub/source.h"

namespace quarry {
namespace {

// Far more than a run can read. Some splits have so many more that they would swell the plan.
constexpr uint64_t kMostBytes = 16'000'000'000;
constexpr size_t kMostFiles = 10'000;
constexpr uint64_t kLargestCard = 16 << 20;

// The repository with its revision, and the path in it.
std::pair<std::string, std::string> SplitName(const std::string& data) {
  // As in the Hub's own client, only these revisions may have a slash that is not written %2F.
  static const std::regex kName(
      R"(([^/@]+(?:/[^/@]+)?)(@(?:refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(.*))?)");
  static const std::regex kSlash("%2[fF]");
  const std::string name = data.substr(kDatasetScheme.size());
  std::smatch match;
  if (name.size() > 1024 || !std::regex_match(name, match, kName)) {
    throw InputError("'{}' is not of the form hf://datasets/OWNER/NAME[@REVISION][/PATH]", data);
  }
  return {match.str(1) + std::regex_replace(match.str(2), kSlash, "/"), match.str(3)};
}

std::string ReadCard(const proto::HubRevision& revision, const HubListing& listing) {
  const auto found = listing.find("README.md");
  if (found == listing.end()) return "";
  const proto::SourceFile file = DescribeInPieces(revision, found->first, found->second);
  std::string card;
  while (card.size() < std::min(file.size(), kLargestCard)) card += ReadPiece(file, card.size());
  return card;
}

Dataset OpenOnHub(const proto::DataSource& source, const std::vector<std::string>& usual_splits) {
  const auto [repository, path] = SplitName(std::string(source.data()));
  const proto::HubRevision revision = PinRepository(repository, /*dataset=*/true);
  const HubListing listing = CachedListing(revision);
  DatasetLayout layout{.id = std::string(revision.id())};
  for (const auto& [name, file] : listing) layout.names.push_back(name);
  if (path.empty()) layout.card = ReadCard(revision, listing);

  Dataset dataset{std::format("{}{}@{}{}{}", kDatasetScheme, revision.id(), revision.commit(),
                              path.empty() ? "" : "/", path)};
  uint64_t bytes = 0;
  for (const std::string& name :
       FindDataFiles(layout, {path, source.config(), source.split(), usual_splits})) {
    if (bytes >= kMostBytes || dataset.files.size() == kMostFiles) break;
    dataset.files.push_back(DescribeInPieces(revision, name, listing.at(name)));
    bytes += dataset.files.back().size();
  }
  return dataset;
}

}  // namespace

Dataset OpenDataset(const proto::DataSource& source, const DigestMemo& digests,
                    const std::vector<std::string>& usual_splits) {
  if (source.data().starts_with(kDatasetScheme)) return OpenOnHub(source, usual_splits);
  const fs::path path = source.data();
  if (!fs::is_regular_file(path)) {
    throw InputError("there is no data file {}; give a file, hf://datasets/OWNER/NAME or self",
                     source.data());
  }
  if (source.has_config() || source.has_split()) {
    throw InputError("{} is one file; remove 'config' and 'split', which are for Hub data sets",
                     source.data());
  }
  return {path, {OpenModel(path.parent_path(), digests)->Describe(path.filename())}};
}

}  // namespace quarry
