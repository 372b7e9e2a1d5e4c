#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "base/file.h"

struct evp_md_ctx_st;

namespace quarry {

// A running hash. Digests are lower-case hex. SHA-1 serves only to check git's object ids.
class Hasher {
 public:
  enum class Kind { kSha256, kSha1 };
  explicit Hasher(Kind kind = Kind::kSha256);

  Hasher& Update(std::string_view bytes);
  Hasher& UpdateFromFile(const fs::path& path);
  std::string Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// Whether `text` is that many lower-case hex digits.
bool IsHex(std::string_view text, size_t length);

// `bytes` random bytes from the system's secure generator, as hex.
std::string RandomHex(int bytes);

}  // namespace quarry
