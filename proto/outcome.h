#pragma once

#include <exception>
#include <string>

#include "proto/job.pb.h"

namespace quarry {

// A result has this metric if it was computed on a device: the most of its memory that was in use.
inline constexpr const char* kDeviceBytesMetric = "device_bytes";

// Messages may quote users' bytes, which a Protobuf string could not carry.
std::string Sendable(std::string text);

// How an attempt that threw this has ended.
proto::Outcome OutcomeOf(const std::exception& error);

}  // namespace quarry
