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
  Transfer(const fs::path& scratch, uint64_t size)
      : folder(std::make_unique<TempFolder>(scratch)),
        path(folder->path() / "blob"),
        writer(std::in_place, File::Create(path)),
        lacking(size) {}

  std::mutex mutex;
  // Until the blob is stored. The rest stays a while longer, in case the last reply is lost.
  std::unique_ptr<TempFolder> folder;
  fs::path path;
  std::optional<BlobWriter> writer;
  uint64_t received = 0;
  std::atomic<uint64_t> lacking;
  std::atomic<double> last_used = NowSeconds();
};

std::shared_ptr<Receiver::Transfer> Receiver::Find(const proto::WriteBlobRequest& request) {
  const std::scoped_lock lock(mutex_);
  if (const auto found = transfers_.find(request.transfer()); found != transfers_.end())
    return found->second;
  std::erase_if(transfers_, [](const auto& own) {
    return own.second.use_count() == 1 && own.second->last_used < NowSeconds() - kIdleSeconds;
  });
  size_t open = 0;
  uint64_t promised = kReserveBytes;
  for (const auto& [id, transfer] : transfers_) {
    open += transfer->lacking > 0 ? 1 : 0;
    promised += transfer->lacking;
  }
  if (open >= kMostTransfers)
    throw Unavailable("the coordinator is taking in as many blobs as it can");
  if (const uint64_t free = store_.FreeBytes();
      free < promised || free - promised < request.blob().size()) {
    throw Unavailable(std::format("the coordinator's disk is full: {} has no room for {}",
                                  store_.location(), FormatBytes(request.blob().size())));
  }
  return transfers_[request.transfer()] =
             std::make_shared<Transfer>(scratch_.path(), request.blob().size());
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
    if (transfer->writer && request.offset() == transfer->received) {
      transfer->writer->Hand(request.data());
      transfer->received += request.data().size();
      transfer->lacking = std::max(blob.size(), transfer->received) - transfer->received;
    }
    if (transfer->writer && transfer->lacking == 0) {
      if (transfer->writer->Finish() != blob.digest() || transfer->received != blob.size()) {
        throw std::runtime_error(
            "the bytes that were sent are not those of their digest; was the file changed?");
      }
      store_.Put(transfer->path, blob);
      transfer->writer.reset();
      transfer->folder.reset();
    }
    transfer->last_used = NowSeconds();
    reply.set_offset(transfer->received);
    reply.set_complete(!transfer->writer);
    return reply;
  } catch (const std::exception& error) {
    Forget(request.transfer());
    if (IsNoRoom(error))
      throw Unavailable(std::format("the coordinator's disk is full: {}", store_.location()));
    throw;
  }
}

}  // namespace quarry
