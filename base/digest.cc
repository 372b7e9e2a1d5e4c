#include "base/digest.h"

#include <openssl/evp.h>
#include <openssl/rand.h>

#include <algorithm>
#include <array>
#include <format>
#include <future>
#include <stdexcept>
#include <vector>

namespace quarry {
namespace {

void Check(int status) {
  if (status != 1) throw std::runtime_error("OpenSSL failed to hash or to draw random bytes");
}

std::string Hex(std::span<const unsigned char> bytes) {
  std::string hex;
  for (const unsigned char byte : bytes) hex += std::format("{:02x}", byte);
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
  constexpr uint64_t kChunk = 4 << 20;
  const File file = File::Open(path);
  const uint64_t size = std::min(count, std::max(first, file.size()) - first);
  const auto read = [&](uint64_t offset, std::string& chunk) {
    chunk.resize(std::min(kChunk, size - offset));
    file.Read(first + offset, std::as_writable_bytes(std::span(chunk)));
  };
  std::string chunk;
  std::string next;
  read(0, chunk);
  for (uint64_t offset = kChunk; offset < size; offset += kChunk) {
    // Reading takes a third of the time.
    std::future<void> reading = std::async(std::launch::async, read, offset, std::ref(next));
    Update(chunk);
    reading.get();
    chunk.swap(next);
  }
  Update(chunk);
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
