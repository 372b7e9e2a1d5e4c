#pragma once

#include <map>
#include <string>
#include <vector>

#include "proto/ledger.pb.h"
#include "proto/trace.pb.h"

namespace quarry {

// Takes out of what is published all that tells of the machines and people that made it.
class Redactor {
 public:
  // Learns a run's local paths and the workers that its log names.
  void Learn(const proto::RunRecord& run);
  void LearnSecret(const std::string& secret) { phrases_[secret] = "[token]"; }

  // Without those, nor any other folder, URL, address, Hub token or name of this machine.
  std::string operator()(std::string text) const;
  // The same for all its text, with a number for each worker.
  void Clean(proto::Trace& trace) const;

 private:
  // What each becomes: phrases wherever they occur, and names where they are whole words.
  std::map<std::string, std::string, std::greater<>> phrases_;
  std::map<std::string, std::string> names_;
};

// With each local path as "./NAME".
proto::Recipe WithoutPaths(proto::Recipe recipe);

}  // namespace quarry
