#pragma once

#include <exception>
#include <string>

#include "proto/job.pb.h"

namespace quarry {

// Messages may quote users' bytes, which a Protobuf string could not carry.
std::string Sendable(std::string text);

// How an attempt that threw this has ended.
proto::Outcome OutcomeOf(const std::exception& error);

}  // namespace quarry
