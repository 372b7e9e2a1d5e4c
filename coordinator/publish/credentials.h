#pragma once

#include <string>
#include <vector>

#include "base/file.h"
#include "proto/credentials.pb.h"
#include "proto/recipe.pb.h"

namespace quarry {

// The tokens that the coordinator may publish with: named ones, each limited to its namespaces, and
// for the operator alone the coordinator's own HF_TOKEN.
class Credentials {
 public:
  // The file need not exist. A fault in it is an InputError.
  explicit Credentials(const fs::path& file);

  // Names the first credential that covers the target, unless it names one or the operator may do
  // without. An InputError if none does.
  void Choose(proto::Publish& target, bool is_operator) const;

  // For a target that has been through Choose.
  std::string Token(const proto::Publish& target) const;

  std::vector<std::string> AllTokens() const;

 private:
  proto::Credentials named_;
};

}  // namespace quarry
