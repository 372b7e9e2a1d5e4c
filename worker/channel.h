#pragma once

#include <google/protobuf/message_lite.h>

#include <chrono>

namespace quarry {

// One end of a socket that carries whole messages between a worker and its child.
class Channel {
 public:
  // Takes over the descriptor.
  explicit Channel(int socket) : socket_(socket) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel();

  // Both return false once the other end has gone.
  bool Send(const google::protobuf::MessageLite& message) const;
  bool Receive(google::protobuf::MessageLite& message) const;

  // Whether Receive has something to return, waiting up to `limit`.
  bool Ready(std::chrono::milliseconds limit) const;

  int socket() const { return socket_; }

 private:
  int socket_;
};

}  // namespace quarry
