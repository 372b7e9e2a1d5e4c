#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "proto/watch.pb.h"

namespace quarry {

// For nights whose runs are filled in.

// "2027-01-04 02:00 UTC: 2 published, 1 failed, 3 skipped".
std::string Headline(const proto::Watch& watch, const proto::Night& night);

// For each model and each error: what it is, what became of it, and why or where.
std::vector<std::vector<std::string>> NightRows(const proto::Night& night);

nlohmann::ordered_json NightJson(const proto::Night& night);

// That, with the watch's name and a `text` for chat services.
std::string WebhookBody(const proto::Watch& watch, const proto::Night& night);

}  // namespace quarry
