#include "base/digest.h"

#include <openssl/evp.h>
#include <openssl/rand.h>

#include <algorithm>
#include <array>
#include <format>
#include <stdexcept>
#include <vector>

namespace quarry {
namespace {

void Check(int status) {
  if (status != 1) throw std::runtime_error("OpenSSL failed to hash or to draw random bytes");
}

std::string Hex(std::span<const unsigned char> bytes) {
  std::string hex;
  // A plan takes a digest for each job, and std::format would take longer than the hash.
  constexpr std::string_view kDigits = "0123456789abcdef";
  for (const unsigned char byte : bytes) hex += {kDigits[byte >> 4], kDigits[byte & 15]};
  return hex;
}

}  // namespace

Hasher::Hasher(Kind kind) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  Check(EVP_DigestInit(context_.get(), kind == Kind::kSha256 ? EVP_sha256()
                                       : kind == Kind::kSha1 ? EVP_sha1()
                                                             : EVP_md5()));
}

Hasher& Hasher::Update(std::string_view bytes) {
  Check(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
  return *this;
}

Hasher& Hasher::UpdateFromFile(const fs::path& path, uint64_t first, uint64_t count) {
  // It stays in the core's cache between reading and hashing.
  constexpr uint64_t kChunk = 128 << 10;
  const File file = File::Open(path);
  const uint64_t size = std::min(count, std::max(first, file.size()) - first);
  std::string chunk;
  for (uint64_t done = 0; done < size; done += kChunk) {
    chunk.resize(std::min(kChunk, size - done));
    file.Read(first + done, std::as_writable_bytes(std::span(chunk)));
    Update(chunk);
  }
  return *this;
}

std::string Hasher::Finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned int size = 0;
  Check(EVP_DigestFinal_ex(context_.get(), digest.data(), &size));
  return Hex(std::span(digest).first(size));
}

bool IsHex(std::string_view text, size_t length) {
  return text.size() == length && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

std::string RandomHex(int bytes) {
  std::vector<unsigned char> random(bytes);
  Check(RAND_bytes(random.data(), bytes));
  return Hex(random);
}

}  // namespace quarry
