#include "store/store.h"

#include "base/digest.h"
#include "base/error.h"

namespace quarry {

const std::string& BlobName(const proto::Blob& blob) {
  if (!IsHex(blob.digest(), 64)) throw InputError("a blob's digest is not 64 hex digits");
  return blob.digest();
}

bool IsIntact(const Store& store, const proto::Blob& blob) {
  Hasher hasher;
  try {
    for (uint64_t done = 0; done < blob.size();) {
      const std::string chunk = store.Read(blob, done);
      hasher.Update(chunk);
      done += chunk.size();
    }
  } catch (const DamagedBlob&) {
    return false;
  }
  return store.Has(blob) && hasher.Finish() == blob.digest();
}

}  // namespace quarry
