#pragma once

#include <string>

#include "proto/service.pb.h"

namespace quarry {

// Each watch, when it is next due, and its last night.
std::string LastNightsText(const proto::WatchList& list);

// With all the nights that the list has.
std::string WatchListJson(const proto::WatchList& list);

}  // namespace quarry
