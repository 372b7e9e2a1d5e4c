#pragma once

#include <memory>

#include "base/file.h"
#include "store/store.h"

namespace quarry {

inline bool IsS3(std::string_view location) { return location.starts_with("s3://"); }

// A store in an S3-compatible bucket. Credentials, region and AWS_ENDPOINT_URL come from the
// environment, as for AWS's own tools. A server that does not answer is Unavailable.
class S3Store final : public Store {
 public:
  explicit S3Store(std::string location);
  ~S3Store() override;

  // An InputError if the bucket is missing or refuses the credentials.
  void Check() const;
  void Upload(const fs::path& file, const proto::Blob& blob, const Persister& persist) const;

  bool Has(const proto::Blob& /*blob*/) const override { return true; }
  // In the background. If that fails, the blob is left to the next collection.
  void Remove(const proto::Blob& blob) const override;
  std::string Read(const proto::Blob& blob, uint64_t offset) const override;
  std::vector<proto::Blob> ListOlder(double seconds) const override;
  uint64_t FreeBytes() const override { return UINT64_MAX; }
  std::string location() const override { return location_; }

 private:
  struct Bucket;
  std::string location_;
  std::unique_ptr<Bucket> bucket_;
};

}  // namespace quarry
