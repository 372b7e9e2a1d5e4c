#include "stages/formats/table/runtime.h"

#include <algorithm>

namespace quarry::table {

int64_t FullInterval(const Architecture& a) {
  const auto main = std::span(a.mixing).first(a.blocks);
  const int64_t interval = 1 + (std::ranges::find(main, Mixing::kFull) - main.begin());
  for (int64_t block = 0; block < a.blocks; ++block) {
    if ((main[block] == Mixing::kFull) != ((block + 1) % interval == 0)) return 0;
  }
  return interval;
}

bool HasWindows(const Architecture& a) {
  return std::ranges::count(a.mixing, Mixing::kWindowed) > 0;
}

int64_t ChooseContext(const proto::Output& keys, const ModelConfig& config, bool runs_windows) {
  if (keys.has_context_window_size()) return keys.context_window_size();
  if (runs_windows || !HasWindows(config.architecture)) return config.max_positions;
  return std::min(config.max_positions, config.architecture.window);
}

void NoteContext(const proto::Output& keys, const ModelConfig& config, bool runs_windows,
                 std::set<std::string>& notes) {
  const int64_t context = ChooseContext(keys, config, runs_windows);
  const int64_t exact = ChooseContext({}, config, runs_windows);
  if (exact < config.max_positions) {
    notes.insert(std::format(
        "the runtime of output '{}' has no sliding windows for this model, so it is right for {} "
        "tokens; its context is {}",
        keys.name(), exact, context));
  } else if (context > exact) {
    notes.insert(std::format("output '{}' has a context of {} tokens, but the model is made for {}",
                             keys.name(), context, exact));
  }
}

bool IsLicence(const std::string& file) {
  return file.starts_with("LICENSE") || file.starts_with("NOTICE");
}

}  // namespace quarry::table
