#pragma once

#include <string>
#include <vector>

#include "hub/digest_memo.h"
#include "proto/recipe.pb.h"
#include "proto/source.pb.h"

namespace quarry {

// The files that a recipe's `data` names.
struct Dataset {
  // As a recipe would name it, with its commit if it has one.
  std::string pinned_name;
  // In order, and never empty. A job whose settings name them reads them with
  // stages/calibrate/rows.h. Those on the Hub need no fetch job; see hub/dataset_pieces.h.
  std::vector<proto::SourceFile> files;
};

// `source.data` is a local file or hf://datasets/OWNER/NAME[@REVISION][/PATH]. Without
// `source.split`, the first of `usual_splits` that exists is taken, or else the only split. Of the
// Hub it reads only the listing and the card. What the user can mend is an InputError.
Dataset OpenDataset(const proto::DataSource& source, const DigestMemo& digests,
                    const std::vector<std::string>& usual_splits = {"train"});

}  // namespace quarry
