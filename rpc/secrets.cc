#include "rpc/secrets.h"

#include <arpa/inet.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>

#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <memory>
#include <regex>

#include "base/digest.h"
#include "base/error.h"
#include "base/text.h"

namespace quarry {
namespace {

constexpr int kValidDays = 3650;

void Check(int status) {
  if (status <= 0) throw std::runtime_error("OpenSSL failed to make a certificate");
}

template <typename T>
auto Own(T* pointer, void (*free)(T*)) {
  Check(pointer != nullptr ? 1 : 0);
  return std::unique_ptr<T, void (*)(T*)>(pointer, free);
}

std::string AlternativeName(const std::string& host) {
  std::array<char, 16> address{};
  for (const int family : {AF_INET, AF_INET6}) {
    if (inet_pton(family, host.c_str(), address.data()) == 1) return "IP:" + host;
  }
  static const std::regex kName(R"((\*\.)?[\w-]+(\.[\w-]+)*)");
  if (host.size() < 256 && std::regex_match(host, kName)) return "DNS:" + host;
  throw InputError("'{}' is neither a DNS name nor an IP address; give it without a port", host);
}

std::string Pem(const std::function<int(BIO*)>& write) {
  const auto memory = Own(BIO_new(BIO_s_mem()), BIO_free_all);
  Check(write(memory.get()));
  char* bytes = nullptr;
  const auto size = BIO_get_mem_data(memory.get(), &bytes);
  return {bytes, static_cast<size_t>(size)};
}

std::string Certificate(EVP_PKEY* key, const std::string& names) {
  const auto owner = Own(X509_new(), X509_free);
  X509* certificate = owner.get();
  Check(X509_set_version(certificate, X509_VERSION_3));
  const std::string serial = RandomHex(7);
  Check(ASN1_INTEGER_set_uint64(X509_get_serialNumber(certificate),
                                std::stoull(serial, nullptr, 16)));
  // From yesterday, for machines whose clocks are behind.
  X509_time_adj_ex(X509_getm_notBefore(certificate), -1, 0, nullptr);
  X509_time_adj_ex(X509_getm_notAfter(certificate), kValidDays, 0, nullptr);
  const std::string subject = "Quarry " + serial;
  X509_NAME* name = X509_get_subject_name(certificate);
  Check(X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC,
                                   reinterpret_cast<const unsigned char*>(subject.c_str()), -1, -1,
                                   0));
  Check(X509_set_issuer_name(certificate, name));
  Check(X509_set_pubkey(certificate, key));
  for (const auto& [id, value] :
       {std::pair(NID_subject_alt_name, names.c_str()), {NID_ext_key_usage, "serverAuth"}}) {
    Check(X509_add_ext(
        certificate,
        Own(X509V3_EXT_conf_nid(nullptr, nullptr, id, value), X509_EXTENSION_free).get(), -1));
  }
  Check(X509_sign(certificate, key, EVP_sha256()));
  return Pem([&](BIO* to) { return PEM_write_bio_X509(to, certificate); });
}

}  // namespace

void MakeSecrets(const fs::path& folder, std::span<const std::string> hosts) {
  std::vector<std::string> names(hosts.size());
  std::ranges::transform(hosts, names.begin(), AlternativeName);
  const auto key = Own(EVP_EC_gen("P-256"), EVP_PKEY_free);
  const std::map<std::string, std::string> files = {
      {kCertificateFile, Certificate(key.get(), Join(names, ","))},
      {kKeyFile, Pem([&](BIO* to) {
         return PEM_write_bio_PKCS8PrivateKey(to, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
       })},
      {kWorkerTokenFile, RandomHex(32)},
      {kSubmitterTokenFile, RandomHex(32)},
      {kMonitorTokenFile, RandomHex(32)}};
  for (const auto& [name, content] : files) {
    if (!fs::exists(folder / name)) continue;
    throw InputError(
        "{} exists, and new secrets would lock out all who have the old; remove the folder, or "
        "choose another --out",
        (folder / name).string());
  }
  if (fs::create_directories(folder)) fs::permissions(folder, fs::perms::owner_all);
  for (const auto& [name, content] : files)
    ReplaceFile(folder / name, content, name == kCertificateFile ? 0644 : 0600);
}

std::string ReadSecret(const fs::path& path) {
  try {
    std::string secret(Trim(ReadFile(path)));
    if (!secret.empty()) return secret;
  } catch (const std::system_error& error) {
    throw InputError("{}; `quarry certify` writes such files", error.what());
  }
  throw InputError("{} is empty; `quarry certify` writes such files", path.string());
}

}  // namespace quarry
