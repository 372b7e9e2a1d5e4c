#include "coordinator/receiver.h"

#include <atomic>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "store/blob_writer.h"

namespace quarry {
namespace {

// For the ledger, which may be on the same disk, and whose failure stops the coordinator.
constexpr uint64_t kReserveBytes = 64 << 20;
constexpr size_t kMostTransfers = 512;
constexpr double kIdleSeconds = 120;

}  // namespace

struct Receiver::Transfer {
  explicit Transfer(const fs::path& scratch) : folder(scratch), writer(File::Create(path())) {}

  fs::path path() const { return folder.path() / "blob"; }

  std::mutex mutex;
  TempFolder folder;
  BlobWriter writer;
  uint64_t received = 0;
  bool ended = false;
  std::atomic<double> last_used = NowSeconds();
};

std::shared_ptr<Receiver::Transfer> Receiver::Find(const proto::WriteBlobRequest& request) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = transfers_.find(request.transfer()); found != transfers_.end())
    return found->second;
  std::erase_if(transfers_, [](const auto& own) {
    return own.second->last_used < NowSeconds() - kIdleSeconds;
  });
  if (transfers_.size() >= kMostTransfers)
    throw Unavailable("the coordinator is taking in as many blobs as it can");
  if (const uint64_t free = store_.FreeBytes();
      free < kReserveBytes || free - kReserveBytes < request.blob().size()) {
    throw Unavailable(std::format("the coordinator's disk is full: {} has no room for {}",
                                  store_.location(), FormatBytes(request.blob().size())));
  }
  return transfers_[request.transfer()] = std::make_shared<Transfer>(scratch_.path());
}

void Receiver::Forget(const std::string& id) {
  const std::scoped_lock lock(mutex_);
  transfers_.erase(id);
}

proto::WriteBlobReply Receiver::Write(const proto::WriteBlobRequest& request) {
  const proto::Blob& blob = request.blob();
  if (!IsHex(request.transfer(), 32)) throw InputError("a transfer's id is not 32 hex digits");
  proto::WriteBlobReply reply;
  try {
    // A result's bytes are taken even if they are there, as those may be damaged or about to go.
    reply.set_complete(request.is_upload() && store_.Has(blob));
    if (reply.complete()) return reply;
    const std::shared_ptr<Transfer> transfer = Find(request);
    const std::scoped_lock lock(transfer->mutex);
    if (transfer->ended) return reply;
    transfer->last_used = NowSeconds();
    if (request.offset() == transfer->received) {
      transfer->writer.Hand(request.data());
      transfer->received += request.data().size();
    }
    reply.set_offset(transfer->received);
    if (transfer->received < blob.size()) return reply;

    transfer->ended = true;
    Forget(request.transfer());
    if (transfer->writer.Finish() != blob.digest() || transfer->received != blob.size()) {
      throw std::runtime_error(
          "the bytes that were sent are not those of their digest; was the file changed?");
    }
    store_.Put(transfer->path(), blob);
    reply.set_complete(true);
    return reply;
  } catch (const std::system_error& error) {
    Forget(request.transfer());
    if (IsNoRoom(error))
      throw Unavailable(std::format("the coordinator's disk is full: {}", store_.location()));
    throw;
  }
}

}  // namespace quarry
