#pragma once

#include <string>
#include <vector>

#include "coordinator/plan/outputs.h"
#include "coordinator/plan/source_model.h"

namespace quarry {

// What `repo` and `branch` may name between braces.
struct Placeholders {
  // Of the source: the name after the slash or of the folder, and the owner if it has one.
  std::string model;
  std::string author;
  // Of the output. Its type counts as its scheme.
  std::string name;
  std::string format;
  std::string scheme;
};

// With placeholders and defaults filled in. A name that the Hub would refuse is an InputError.
proto::Publish ResolveTarget(proto::Publish target, const Placeholders& values);

// An InputError if the recipe would publish what it does not score.
void RequireEval(const proto::Recipe& recipe);

// Refuses gates that could never be checked. A recipe that publishes gains the limit on its source.
void PrepareGate(proto::Recipe& recipe, const Architecture& architecture);

// Gives each output its gate, and its publish job if the recipe asks for that. All else is planned.
void PlanPublishing(std::vector<ResolvedOutput>& outputs, SourceModel& model, JobGraph& graph,
                    const proto::Plan& plan);

}  // namespace quarry
