#pragma once

#include <string>

#include "proto/plan.pb.h"

namespace quarry {

// What `quarry plan` prints.
std::string PlanText(const proto::Plan& plan);
std::string PlanJson(const proto::Plan& plan);

}  // namespace quarry
