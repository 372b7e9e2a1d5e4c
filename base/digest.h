#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/file.h"

struct evp_md_ctx_st;

namespace quarry {

// A running hash. Digests are lower-case hex. SHA-1 and MD5 serve only where another's format
// asks for them.
class Hasher {
 public:
  enum class Kind { kSha256, kSha1, kMd5 };
  explicit Hasher(Kind kind = Kind::kSha256);

  Hasher& Update(std::string_view bytes);
  // From as much of this range as the file has.
  Hasher& UpdateFromFile(const fs::path& path, uint64_t first = 0, uint64_t count = UINT64_MAX);
  std::string Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// Whether `text` is that many lower-case hex digits.
bool IsHex(std::string_view text, size_t length);

// `bytes` random bytes from the system's secure generator, as hex.
std::string RandomHex(int bytes);

}  // namespace quarry
