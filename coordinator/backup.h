#pragma once

#include "coordinator/ledger.h"
#include "proto/ledger.pb.h"

namespace quarry {

// Fills a ledger that has no runs. An InputError otherwise, or if the backup is of another format.
void Restore(const proto::Backup& backup, Ledger& ledger);

}  // namespace quarry
