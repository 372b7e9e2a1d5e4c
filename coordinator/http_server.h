#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "coordinator/access.h"

namespace quarry {

// What an HttpServer serves, to GET alone.
struct Site {
  struct Reply {
    std::string type;
    std::string body;
    // Its Content-Security-Policy.
    std::string policy = "default-src 'none'";
  };
  using Query = std::map<std::string, std::string>;

  // The option that gives its address, for messages.
  std::string option;
  // Who may read it, besides the operator.
  Role reader;
  // By path. Any thread may call them. An InputError means that there is no such thing.
  std::map<std::string, std::function<Reply(const Query&)>> pages;
};

// Serves a site until it is destroyed. Every request needs a token: as a bearer's, or as the
// password that a browser asks for. It uses the certificate in `secrets` unless the address is
// loopback.
class HttpServer {
 public:
  HttpServer(const std::string& address, const fs::path& secrets, const Access& access,
             const Site& site);
  ~HttpServer();

  // With the port that it took.
  const std::string& address() const { return address_; }
  std::string url() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
  std::string address_;
};

}  // namespace quarry
