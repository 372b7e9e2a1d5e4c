#include "stages/questions/forest.h"

#include <algorithm>
#include <format>
#include <map>

#include "model/safetensors.h"

namespace quarry {
namespace {

// A slice takes no further question once it has this many.
constexpr int32_t kSliceRows = 1024;

std::string QuestionsFile(int64_t part) { return std::format("questions-{}.safetensors", part); }

class Planter {
 public:
  void Add(const EncodedQuestion& question) {
    if (forest_.slices.empty() || forest_.slices.back() >= kSliceRows) {
      forest_.slices.push_back(0);
      children_.clear();
    }
    const auto start = static_cast<int32_t>(forest_.tokens.size()) - forest_.slices.back();
    for (const auto& [tokens, own, characters] : question.choices) {
      const auto choice = static_cast<int32_t>(forest_.characters.size());
      int32_t row = -1;
      for (int64_t next = 1; next < std::ssize(tokens); ++next) {
        row = Child(row, tokens[next - 1]);
        if (next >= std::ssize(tokens) - own)
          forest_.targets.push_back({start + row, tokens[next], choice});
      }
      forest_.characters.push_back(characters);
    }
    forest_.questions.push_back({static_cast<int32_t>(question.choices.size()), question.right});
  }

  void Write(const fs::path& path) {
    std::ranges::stable_sort(forest_.targets, {}, &Forest::Target::row);
    WriteSafetensors(path, {{"tokens", Records(forest_.tokens)},
                            {"parents", Records(forest_.parents)},
                            {"slices", Records(forest_.slices)},
                            {"targets", Records(forest_.targets)},
                            {"characters", Records(forest_.characters)},
                            {"questions", Records(forest_.questions)}});
  }

 private:
  int32_t Child(int32_t parent, int32_t token) {
    const auto [child, is_new] = children_.try_emplace({parent, token}, forest_.slices.back());
    if (is_new) {
      forest_.tokens.push_back(token);
      forest_.parents.push_back(parent);
      ++forest_.slices.back();
    }
    return child->second;
  }

  Forest forest_;
  // Of the last slice, by parent and token.
  std::map<std::pair<int32_t, int32_t>, int32_t> children_;
};

int64_t Size(const EncodedQuestion& question) {
  int64_t size = std::ssize(question.choices.front().tokens) - question.choices.front().own;
  for (const EncodedQuestion::Choice& choice : question.choices) size += choice.own;
  return size;
}

}  // namespace

void WriteForests(std::vector<EncodedQuestion> questions, int64_t parts, JobContext& job) {
  // Those that begin alike come together.
  std::ranges::stable_sort(questions, {}, [](const EncodedQuestion& question) -> const auto& {
    return question.choices.front().tokens;
  });
  int64_t total = 0;
  for (const EncodedQuestion& question : questions) total += Size(question);
  int64_t taken = 0;
  auto next = questions.begin();
  for (int64_t part = 0; part < parts; ++part) {
    Planter planter;
    for (; taken * parts < total * (part + 1); ++next) {
      planter.Add(*next);
      taken += Size(*next);
    }
    planter.Write(job.Output(QuestionsFile(part)));
  }
}

Forest ReadForest(const JobContext& job, int64_t part) {
  const fs::path path = job.Input("questions", QuestionsFile(part));
  return {.tokens = ReadRecords<int32_t>(path, "tokens"),
          .parents = ReadRecords<int32_t>(path, "parents"),
          .slices = ReadRecords<int32_t>(path, "slices"),
          .targets = ReadRecords<Forest::Target>(path, "targets"),
          .characters = ReadRecords<int32_t>(path, "characters"),
          .questions = ReadRecords<Forest::Question>(path, "questions")};
}

}  // namespace quarry
