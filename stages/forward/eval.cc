#include "stages/forward/eval.h"

#include <ATen/ops/tensor.h>
#include <malloc.h>

#include "model/block.h"
#include "model/cpu/attention.h"
#include "model/cpu/matmul.h"
#include "model/ends.h"
#include "model/mixture.h"
#include "model/sizes.h"
#include "model/token_tree.h"
#include "stages/device.h"
#include "stages/hidden.h"
#include "stages/messages.h"
#include "stages/questions/forest.h"
#include "stages/stages.h"

namespace quarry {
namespace {

// Narrow models would gain little from the rounding, and it could send a token to another expert.
bool UsesShorts(const Architecture& a) {
  constexpr int64_t kLeastWidth = 512;
  return !OnDevice() && FastProductType() == at::kShort && a.width >= kLeastWidth &&
         a.experts.count == 0;
}

// A portion's samples, and the file of their activations, which each step overwrites. A forest's
// rows count as samples of one token.
class Pass {
 public:
  Pass(const proto::EvalTask& task, const JobWeights& weights, JobContext& job,
       const fs::path& path)
      : weights_(weights),
        a_(weights.architecture()),
        job_(job),
        steps_(task.units_size()),
        forest_(task.portion().samples() > 0 ? Forest() : ReadForest(job, task.portion().part())),
        ids_(task.portion().samples() > 0 ? LoadWindows(job, task.portion())
                                          : at::tensor(forest_.tokens).unsqueeze(1)),
        file_(path, "hidden", at::kFloat, {ids_.size(0), ids_.size(1), a_.width}),
        hidden_(job.HasInput("hidden") ? OpenTensorFile(job.Input("hidden", kHiddenFile))
                                       : file_.stored()) {}

  void Embed() {
    const StoredTensor& embedding = weights_.Stored(a_.embedding());
    Step("the embedding", EvenSlices({}), [&](int64_t first, int64_t count) {
      return quarry::Embed(a_, embedding, ids_.narrow(0, first, count));
    });
  }

  void JoinForMtp() {
    const MtpInput join(a_, weights_.Stored(a_.embedding()), weights_.loader(), ExactOps());
    Step("the MTP block's input", EvenSlices({}), [&](int64_t first, int64_t count) {
      return join(ids_.narrow(0, first, count), LoadRows(hidden_, first, count));
    });
  }

  void Advance(const Unit& unit) {
    if (done_ == 0) ReleaseHoles(unit);
    unit.span == Unit::kExperts ? AdvanceExperts(unit) : AdvanceBlock(unit);
    ReleaseHoles(unit);
    ++done_;
  }

  const StoredTensor& result() const { return file_.stored(); }

 private:
  // Small allocations split the holes that activations leave in the heap, and the next ones then
  // take new pages. For short slices that wastes little, and fresh pages would cost time.
  void ReleaseHoles(const Unit& unit) const {
    constexpr uint64_t kWorthReleasing = 80'000'000;
    if (ForwardBytes(a_, unit, ids_.size(0), ids_.size(1)) > kWorthReleasing) malloc_trim(0);
  }

  void AdvanceExperts(const Unit& unit) {
    Mixture mixture(a_, unit.block, weights_.loader(), ExactOps(), at::kFloat);
    Step(UnitName(a_, unit), EvenSlices(unit), [&](int64_t first, int64_t count) {
      return mixture.Forward(LoadRows(hidden_, first, count));
    });
  }

  void AdvanceBlock(const Unit& unit) {
    const Ops& ops = UsesShorts(a_) ? CpuOpsAttendingInShorts() : ExactOps();
    Block block(a_, unit, weights_.loader(), ops, at::kFloat);
    block.MultiplyWith([this](const at::Tensor& x, const at::Tensor& weight) {
      return EvalProduct(a_, x, weight);
    });
    const bool has_trees = !forest_.slices.empty();
    Step(UnitName(a_, unit), has_trees ? forest_.slices : EvenSlices(unit),
         [&](int64_t first, int64_t count) {
           const at::Tensor x = LoadRows(hidden_, first, count);
           if (!has_trees) return block.Forward(x);
           return block.Forward(x, TokenTree(std::span(forest_.parents).subspan(first, count)));
         });
  }

  std::vector<int32_t> EvenSlices(const Unit& unit) const {
    const int64_t size = ForwardSamples(unit, ids_.size(1), OnDevice());
    std::vector<int32_t> slices;
    for (int64_t left = ids_.size(0); left > 0; left -= size) {
      slices.push_back(static_cast<int32_t>(std::min(size, left)));
    }
    return slices;
  }

  void Step(const std::string& name, const std::vector<int32_t>& slices,
            const std::function<at::Tensor(int64_t first, int64_t count)>& compute) {
    int64_t first = 0;
    for (const int64_t count : slices) {
      job_.ReportProgress((done_ + static_cast<double>(first) / ids_.size(0)) / steps_, {});
      const at::Tensor values = compute(first, count);
      RequireFinite(values, name);
      file_.WriteRows(first, values);
      first += count;
    }
    hidden_ = file_.stored();
  }

  const JobWeights& weights_;
  const Architecture& a_;
  JobContext& job_;
  int steps_;
  int done_ = 0;
  Forest forest_;
  at::Tensor ids_;
  TensorFile file_;
  StoredTensor hidden_;
};

}  // namespace

at::Tensor EvalProduct(const Architecture& a, const at::Tensor& x, const at::Tensor& weight) {
  if (OnDevice()) return ExactOps().Linear(x, weight);
  return UsesShorts(a) ? MultiplyInFineShorts(x.contiguous(), weight) : Multiply(x, weight.t());
}

at::Tensor LoadWindows(const JobContext& job, const proto::Portion& portion) {
  return OpenParts(job, "tokens", kTokensFile).Load(portion.first_sample(), portion.samples());
}

StoredTensor Evaluate(const proto::EvalTask& task, const JobWeights& weights, JobContext& job,
                      const fs::path& path) {
  Pass pass(task, weights, job, path);
  if (!job.HasInput("hidden")) pass.Embed();
  if (task.mtp()) pass.JoinForMtp();
  for (const proto::Unit& unit : task.units()) pass.Advance(FromMessage(unit));
  return pass.result();
}

void RunEval(JobContext& job) {
  const auto task = job.Settings<proto::EvalTask>();
  Evaluate(task, JobWeights(task.weights(), job), job, job.Output(kHiddenFile));
}

}  // namespace quarry
