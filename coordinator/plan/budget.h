#pragma once

#include <set>
#include <string>
#include <vector>

#include "coordinator/plan/free_parts.h"
#include "coordinator/plan/outputs.h"
#include "coordinator/plan/sensitivity.h"

namespace quarry {

// An InputError if it is at fault for any model.
void CheckBudget(const proto::Target& target);

// Spends an output's target. A choice is made of overrides, so a recipe can state it, and the
// format's own checks tell what its runtimes load.
class BudgetPlanner {
 public:
  // A target that the output cannot meet is an InputError. `jobs` is only asked for sizes.
  BudgetPlanner(const proto::Recipe& recipe, ResolvedOutput output, OutputJobs& jobs,
                std::set<std::string>& notes);

  Survey survey() const;

  // From the results of the survey's jobs, or, if there are none, as a guess.
  ResolvedOutput Spend(const std::vector<proto::JobResult>& results,
                       std::set<std::string>& notes) const;

 private:
  struct Candidate {
    std::string scheme;
    proto::Grid grid;
    // Of the output with all free parts in this scheme.
    uint64_t size = 0;
  };

  const proto::Target& target() const { return output_.planned.quantize().target(); }

  void FindCandidates(std::set<std::string>& notes);
  void GroupParts();
  void CheckRange() const;
  // With a scheme for each part.
  ResolvedOutput With(const std::vector<std::string>& schemes, std::set<std::string>& notes) const;
  // In the target's unit: bytes of the folder, or bits of all quantized layers.
  uint64_t SizeOf(const ResolvedOutput& output) const;
  std::string Word(uint64_t size) const;
  // With `expected_kl`, if there are results.
  std::vector<proto::Choice> Choices(const std::vector<proto::JobResult>& results) const;

  const proto::Recipe& recipe_;
  ResolvedOutput output_;
  OutputJobs& jobs_;
  const Architecture& a_;
  std::vector<FreePart> parts_;
  // The smallest first.
  std::vector<Candidate> candidates_;
  // For each part, a number that it shares with those that must get the same scheme.
  std::vector<size_t> groups_;
  // Of all quantized layers.
  uint64_t weights_ = 0;
  uint64_t limit_ = 0;
};

}  // namespace quarry
