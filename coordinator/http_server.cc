#include "coordinator/http_server.h"

#define CPPHTTPLIB_OPENSSL_SUPPORT
#include <absl/strings/escaping.h>
#include <httplib.h>

#include "base/error.h"
#include "rpc/secrets.h"
#include "rpc/transport.h"

namespace quarry {
namespace {

// A browser sends the password to this origin alone, and keeps it out of URLs. A cookie would also
// go to the host's other ports.
std::string AsBearer(const std::string& header) {
  constexpr std::string_view kBasic = "Basic ";
  std::string pair;
  if (!header.starts_with(kBasic) || !absl::Base64Unescape(header.substr(kBasic.size()), &pair))
    return header;
  return "Bearer " + pair.substr(pair.find(':') + 1);
}

void Answer(const Site& site, const Access& access, const httplib::Request& request,
            httplib::Response& response) {
  const auto refuse = [&](int status, const std::string& why) {
    response.status = status;
    response.set_content(why + '\n', "text/plain; charset=utf-8");
  };
  const std::optional<Role> role =
      access.RoleOf(AsBearer(request.get_header_value("Authorization")));
  if (!role) {
    response.set_header("WWW-Authenticate", R"(Basic realm="Quarry")");
    return refuse(httplib::Unauthorized_401, "Give any name, and your token as the password.");
  }
  if (*role != site.reader && *role != Role::kOperator)
    return refuse(httplib::Forbidden_403, "That token is for another role.");
  const auto page = site.pages.find(request.path);
  if (page == site.pages.end() || (request.method != "GET" && request.method != "HEAD"))
    return refuse(httplib::NotFound_404, "There is no such page.");
  try {
    Site::Reply reply = page->second(Site::Query(request.params.begin(), request.params.end()));
    response.status = httplib::OK_200;
    response.set_header("Content-Security-Policy", reply.policy);
    response.set_content(std::move(reply.body), reply.type);
  } catch (const InputError& error) {
    refuse(httplib::NotFound_404, error.what());
  } catch (const std::exception& error) {
    refuse(httplib::ServiceUnavailable_503, error.what());
  }
}

}  // namespace

struct HttpServer::Parts {
  std::unique_ptr<httplib::Server> server;
  std::jthread thread;
};

HttpServer::HttpServer(const std::string& address, const fs::path& secrets, const Access& access,
                       const Site& site)
    : parts_(std::make_unique<Parts>()) {
  parts_->server = IsLocal(address)
                       ? std::make_unique<httplib::Server>()
                       : std::make_unique<httplib::SSLServer>((secrets / kCertificateFile).c_str(),
                                                              (secrets / kKeyFile).c_str());
  httplib::Server& server = *parts_->server;
  if (!server.is_valid())
    throw InputError("{} {} needs TLS, but {} has no certificate; `quarry certify` writes one",
                     site.option, address, secrets.string());
  server.set_payload_max_length(1024);
  server.set_keep_alive_max_count(1);
  // Without SO_REUSEPORT, which would let two coordinators share a port.
  server.set_socket_options([](int socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
  });
  server.set_default_headers(
      {{"Cache-Control", "no-store"}, {"X-Content-Type-Options", "nosniff"}});
  server.set_pre_routing_handler(
      [&access, site](const httplib::Request& request, httplib::Response& response) {
        Answer(site, access, request, response);
        return httplib::Server::HandlerResponse::Handled;
      });
  const std::string named = address.substr(0, address.rfind(':'));
  const std::string host = named.starts_with('[') ? named.substr(1, named.size() - 2) : named;
  int port = IsUnixSocket(address) ? -1 : std::stoi(address.substr(named.size() + 1));
  port = port == 0                                     ? server.bind_to_any_port(host)
         : port > 0 && server.bind_to_port(host, port) ? port
                                                       : -1;
  if (port < 0)
    throw InputError("cannot listen on {}; is it in use? Choose another with {}", address,
                     site.option);
  address_ = std::format("{}:{}", named, port);
  parts_->thread = std::jthread([&server] { server.listen_after_bind(); });
  server.wait_until_ready();
}

HttpServer::~HttpServer() { parts_->server->stop(); }

std::string HttpServer::url() const {
  return std::format("{}://{}/", IsLocal(address_) ? "http" : "https", address_);
}

}  // namespace quarry
