#include "store/s3_store.h"

#include <aws/core/Aws.h>
#include <aws/core/client/DefaultRetryStrategy.h>
#include <aws/core/utils/threading/PooledThreadExecutor.h>
#include <aws/s3/S3Client.h>
#include <aws/s3/model/AbortMultipartUploadRequest.h>
#include <aws/s3/model/CompleteMultipartUploadRequest.h>
#include <aws/s3/model/CreateMultipartUploadRequest.h>
#include <aws/s3/model/DeleteObjectRequest.h>
#include <aws/s3/model/GetObjectRequest.h>
#include <aws/s3/model/HeadBucketRequest.h>
#include <aws/s3/model/HeadObjectRequest.h>
#include <aws/s3/model/ListObjectsV2Request.h>
#include <aws/s3/model/PutObjectRequest.h>
#include <aws/s3/model/UploadPartRequest.h>

#include <sstream>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"

namespace quarry {
namespace {

namespace s3 = Aws::S3::Model;
using Aws::Http::HttpResponseCode;

// With S3's 10,000 parts, a blob can have 320 GiB.
constexpr uint64_t kPartBytes = 32 << 20;

Aws::S3::S3ClientConfiguration Configure() {
  // It is never shut down, as other threads may use it until the process ends.
  [[maybe_unused]] static const bool kStarted = (Aws::InitAPI({}), true);
  Aws::S3::S3ClientConfiguration config(
      Aws::Client::ClientConfigurationInitValues{.shouldDisableIMDS = true});
  if (const auto endpoint = GetEnv("AWS_ENDPOINT_URL")) {
    config.endpointOverride = *endpoint;
    config.useVirtualAddressing = false;
  }
  // Blobs have digests of their own, and not every server knows AWS's checksums.
  config.checksumConfig = {Aws::Client::RequestChecksumCalculation::WHEN_REQUIRED,
                           Aws::Client::ResponseChecksumValidation::WHEN_REQUIRED};
  // Callers retry, and say why they wait.
  config.retryStrategy = std::make_shared<Aws::Client::DefaultRetryStrategy>(1);
  config.requestTimeoutMs = 20'000;
  return config;
}

}  // namespace

struct S3Store::Bucket {
  std::string location;
  std::string name;
  std::string prefix;
  Aws::S3::S3Client client{Configure()};
  Aws::Utils::Threading::PooledThreadExecutor remover{4};

  template <typename Request>
  Request For(const proto::Blob& blob) const {
    Request request;
    request.SetBucket(name);
    request.SetKey(prefix + BlobName(blob));
    return request;
  }

  template <typename Outcome>
  auto Take(Outcome outcome) const {
    if (outcome.IsSuccess()) return std::move(outcome.GetResultWithOwnership());
    const auto& error = outcome.GetError();
    const std::string message = std::format("the store {} fails: {} {}", location,
                                            error.GetExceptionName(), error.GetMessage());
    if (error.ShouldRetry() || error.GetResponseCode() >= HttpResponseCode::INTERNAL_SERVER_ERROR)
      throw Unavailable(message);
    throw std::runtime_error(message);
  }
};

S3Store::S3Store(std::string location) : location_(std::move(location)) {
  const std::string path = location_.substr(location_.find("//") + 2) + "/blobs/";
  const size_t slash = path.find('/');
  bucket_ = std::make_unique<Bucket>(location_, path.substr(0, slash), path.substr(slash + 1));
}

S3Store::~S3Store() = default;

void S3Store::Check() const {
  const auto outcome =
      bucket_->client.HeadBucket(s3::HeadBucketRequest().WithBucket(bucket_->name));
  if (outcome.IsSuccess() || outcome.GetError().ShouldRetry()) return;
  throw InputError(
      "the bucket '{}' is missing or refuses the credentials (HTTP {}); check AWS_ACCESS_KEY_ID, "
      "AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL",
      bucket_->name, static_cast<int>(outcome.GetError().GetResponseCode()));
}

void S3Store::Upload(const fs::path& path, const proto::Blob& blob,
                     const Persister& persist) const {
  const Bucket& b = *bucket_;
  const File file = File::Open(path);
  const auto with_part = [&]<typename Request>(Request request, uint64_t offset) {
    request.SetBody(std::make_shared<std::stringstream>(
        file.ReadString(offset, std::min(kPartBytes, blob.size() - offset))));
    return request;
  };
  if (blob.size() <= kPartBytes) {
    return persist(
        [&] { b.Take(b.client.PutObject(with_part(b.For<s3::PutObjectRequest>(blob), 0))); });
  }
  std::string id;
  persist([&] {
    id = b.Take(b.client.CreateMultipartUpload(b.For<s3::CreateMultipartUploadRequest>(blob)))
             .GetUploadId();
  });
  try {
    s3::CompletedMultipartUpload parts;
    for (int number = 1; (number - 1) * kPartBytes < blob.size(); ++number) {
      persist([&] {
        auto request = with_part(b.For<s3::UploadPartRequest>(blob), (number - 1) * kPartBytes);
        const auto part =
            b.Take(b.client.UploadPart(request.WithUploadId(id).WithPartNumber(number)));
        parts.AddParts(s3::CompletedPart().WithPartNumber(number).WithETag(part.GetETag()));
      });
    }
    persist([&] {
      b.Take(b.client.CompleteMultipartUpload(
          b.For<s3::CompleteMultipartUploadRequest>(blob).WithUploadId(id).WithMultipartUpload(
              parts)));
    });
  } catch (...) {
    b.client.AbortMultipartUpload(b.For<s3::AbortMultipartUploadRequest>(blob).WithUploadId(id));
    throw;
  }
}

void S3Store::Remove(const proto::Blob& blob) const {
  bucket_->remover.Submit([&b = *bucket_, blob, asked = Aws::Utils::DateTime::Now().Seconds()] {
    // By its turn, a job may have stored the same bytes again.
    const auto head = b.client.HeadObject(b.For<s3::HeadObjectRequest>(blob));
    if (head.IsSuccess() && head.GetResult().GetLastModified().Seconds() < asked) {
      b.client.DeleteObject(b.For<s3::DeleteObjectRequest>(blob));
    }
  });
}

std::string S3Store::Read(const proto::Blob& blob, uint64_t offset) const {
  const uint64_t end = std::min(blob.size(), offset + 4 * kChunkBytes);
  auto outcome = bucket_->client.GetObject(bucket_->For<s3::GetObjectRequest>(blob).WithRange(
      std::format("bytes={}-{}", offset, end - 1)));
  if (!outcome.IsSuccess() &&
      (outcome.GetError().GetErrorType() == Aws::S3::S3Errors::NO_SUCH_KEY ||
       outcome.GetError().GetResponseCode() == HttpResponseCode::REQUESTED_RANGE_NOT_SATISFIABLE)) {
    throw DamagedBlob(blob);
  }
  std::ostringstream bytes;
  bytes << bucket_->Take(std::move(outcome)).GetBody().rdbuf();
  if (bytes.view().size() != end - offset) throw DamagedBlob(blob);
  return std::move(bytes).str();
}

std::vector<proto::Blob> S3Store::ListOlder(double seconds) const {
  const double latest = Aws::Utils::DateTime::ComputeCurrentTimestampInAmazonFormat() - seconds;
  std::vector<proto::Blob> blobs;
  auto request = s3::ListObjectsV2Request().WithBucket(bucket_->name).WithPrefix(bucket_->prefix);
  for (;;) {
    const auto page = bucket_->Take(bucket_->client.ListObjectsV2(request));
    for (const s3::Object& object : page.GetContents()) {
      proto::Blob blob;
      blob.set_digest(object.GetKey().substr(bucket_->prefix.size()));
      blob.set_size(object.GetSize());
      if (IsHex(blob.digest(), 64) && object.GetLastModified().SecondsWithMSPrecision() <= latest)
        blobs.push_back(blob);
    }
    if (!page.GetIsTruncated()) return blobs;
    request.SetContinuationToken(page.GetNextContinuationToken());
  }
}

}  // namespace quarry
