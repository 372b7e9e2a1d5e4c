#include "worker/channel.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdint>
#include <span>
#include <string>

namespace quarry {
namespace {

// Repeats `move` (send or recv) until all of `bytes` has passed.
template <typename Move>
bool Transfer(const Move& move, int socket, std::span<std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(move(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL));
    if (count <= 0) return false;
    bytes = bytes.subspan(count);
  }
  return true;
}

}  // namespace

Channel::~Channel() { close(socket_); }

bool Channel::Send(const google::protobuf::MessageLite& message) const {
  std::string bytes = message.SerializeAsString();
  uint64_t size = bytes.size();
  return Transfer(send, socket_, std::as_writable_bytes(std::span(&size, 1))) &&
         Transfer(send, socket_, std::as_writable_bytes(std::span(bytes)));
}

bool Channel::Receive(google::protobuf::MessageLite& message) const {
  uint64_t size = 0;
  if (!Transfer(recv, socket_, std::as_writable_bytes(std::span(&size, 1)))) return false;
  std::string bytes(size, '\0');
  return Transfer(recv, socket_, std::as_writable_bytes(std::span(bytes))) &&
         message.ParseFromString(bytes);
}

bool Channel::Ready(std::chrono::milliseconds limit) const {
  pollfd request{.fd = socket_, .events = POLLIN};
  return poll(&request, 1, static_cast<int>(limit.count())) > 0;
}

}  // namespace quarry
