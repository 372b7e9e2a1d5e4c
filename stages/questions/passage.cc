#include <algorithm>

#include "base/error.h"
#include "stages/questions/encoder.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// Plain enough for any language model, and new to all of them. A change needs a new stage version.
constexpr std::string_view kPassage =
    "The town lies at the end of a long valley, about two hours by train from the nearest city. "
    "Most of the people who live there work on farms or in the small shops along the main street. "
    "In the morning, the children walk to school, and their parents go to work. In the evening, "
    "families sit down to eat dinner together and talk about what happened during the day.\n\n"
    "Every Saturday there is a market in the square in front of the church. Farmers come from all "
    "over the area to sell fruit, vegetables, eggs and cheese. It is a good place to meet friends "
    "and to hear the latest news. When the weather is warm, many people stay until late in the "
    "afternoon, drinking coffee and watching the world go by.\n\n"
    "A few years ago, the river rose after a week of heavy rain, and the water damaged a number of "
    "houses. No one was hurt, but it took several months to repair the roads and the old stone "
    "bridge. Since then, the town has built a wall along the bank to make sure that it does not "
    "happen again. Life has now returned to normal, and most people say that they would not want "
    "to live anywhere else.";

}  // namespace

void RunPassage(JobContext& job) {
  const proto::Wording wording = job.Settings<proto::PassageTask>().wording();
  std::vector<int32_t> ids = Encoder(wording).Encode(kPassage);
  ids.resize(std::min<size_t>(ids.size(), wording.context()));
  if (ids.size() < 2) throw InputError("tokenizer.json makes no tokens of English text");
  const EncodedQuestion::Choice all{.tokens = ids, .own = static_cast<int32_t>(ids.size()) - 1};
  WriteForests({{.choices = {all}}}, 1, job);
}

}  // namespace quarry
