#pragma once

#include <string>

#include "hub/catalog.h"
#include "proto/watch.pb.h"

namespace quarry {

// What a watch wants, and what it makes of it.

// With its defaults filled in. What can be told to be wrong without a model is an InputError.
proto::Watch ResolveWatch(proto::Watch watch);

// The template, and then each family's.
std::vector<proto::Recipe*> Templates(proto::Watch& watch);

// Sorted.
std::vector<std::string> Authors(const proto::Watch& watch);

// Whether a source has the model's author and name.
bool Names(const proto::Watch& watch, const ListedModel& model);

// Whether it is wanted although it is older than the watch.
bool Backfills(const proto::Watch& watch, const ListedModel& model);

// The rest may ask the Hub. What rules a model out is an InputError.

// By what the listing says, and whether it may be downloaded.
void CheckListed(const proto::Watch& watch, const ListedModel& model);

// Changes with the weights, and with nothing else.
std::string HashWeights(const proto::HubRevision& revision);

// For a model that has passed CheckListed: its family's template, pinned to its commit.
proto::Recipe RecipeFor(const proto::Watch& watch, const ListedModel& model);

}  // namespace quarry
