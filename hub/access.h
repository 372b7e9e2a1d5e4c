#pragma once

#include <string>

#include "hub/api.h"

namespace quarry {

// What the token may do, found out without changing anything. Each check throws an InputError, and
// lets pass a kind of token or role that it does not know: the Hub has the last word anyway.

std::string UserName(const HubApi& hub);

void CheckMayCreate(const HubApi& hub);

// These are for a repository that exists.
void CheckMayWrite(const HubApi& hub);
void CheckMayPropose(const HubApi& hub);

}  // namespace quarry
