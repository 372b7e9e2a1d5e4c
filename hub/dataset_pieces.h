#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "hub/client.h"
#include "proto/source.pb.h"

namespace quarry {

// The files of a Hub data set are not fetched whole. A job asks for each piece as it comes to it,
// and the coordinator gets that from the Hub. Such a file's `path` is its hf:// address.

inline constexpr std::string_view kDatasetScheme = "hf://datasets/";
inline constexpr uint64_t kDatasetPieceBytes = 1 << 20;

proto::SourceFile DescribeInPieces(const proto::HubRevision& revision, const std::string& name,
                                   const HubFile& listed);

inline bool IsReadInPieces(const proto::SourceFile& file) {
  return file.path().starts_with(kDatasetScheme);
}

// The bytes from `offset` to the end of its piece, which is downloaded only once. Only a file of
// one piece can be checked against its digest.
std::string ReadPiece(const proto::SourceFile& file, uint64_t offset);

}  // namespace quarry
