#pragma once

#include <format>
#include <string>

#include "proto/plan.pb.h"

namespace quarry {

// cache0 -> cache1 -> ..., each feeding its tune job, and all of those feeding "out".
inline proto::Plan ChainPlan(int blocks, const std::string& variant = "") {
  proto::Plan plan;
  plan.set_boundary_bytes(1);
  plan.set_chain(1);
  proto::Job out;
  const auto add = [&](const std::string& key, const std::string& input) {
    proto::Job* job = plan.add_jobs();
    job->set_key(key);
    job->set_label(key);
    job->set_result_bytes(1);
    if (!input.empty()) (*job->mutable_inputs())["in"] = input;
    return job;
  };
  for (int i = 0; i < blocks; ++i) {
    add(std::format("cache{}", i), i == 0 ? "" : std::format("cache{}", i - 1))
        ->set_transient(true);
    const std::string tune = std::format("tune{}{}", i, i == 1 ? variant : "");
    add(tune, std::format("cache{}", i));
    (*out.mutable_inputs())[tune] = tune;
  }
  add("out" + variant, "")->MergeFrom(out);
  plan.add_outputs()->set_assemble_key("out" + variant);
  return plan;
}

}  // namespace quarry
