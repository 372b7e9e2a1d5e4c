#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "proto/plan.pb.h"
#include "proto/source.pb.h"
#include "stages/description.h"
#include "stages/job_spec.h"

namespace quarry {

// The hash of a stage's version, settings and inputs. Protobuf's own bytes are not canonical, so
// it covers set fields by number and maps by key. Fields marked not_in_key are left out.
std::string JobKey(const StageDescription& stage, const google::protobuf::Message& settings,
                   const JobInputs& inputs);

// Collects a plan's jobs, each once.
class JobGraph {
 public:
  JobGraph(proto::Plan& plan, std::string home) : plan_(plan), home_(std::move(home)) {}

  // Says where `file` comes from. If it is not here yet, jobs whose settings name it wait for a
  // fetch job.
  void SetOrigin(const proto::SourceFile& file, const std::optional<proto::HubRevision>& revision);

  // Returns the job's key.
  std::string Add(const StageDescription& stage, const google::protobuf::Message& settings,
                  const JobSpec& spec);

  // Has job `key` make the results of these jobs on its way.
  void SetByProducts(const std::string& key, const std::vector<std::string>& by_products);

 private:
  std::string Append(const StageDescription& stage, const google::protobuf::Message& settings,
                     const JobSpec& spec, bool uncached);
  std::string AddFetch(const proto::SourceFile& file);

  proto::Plan& plan_;
  std::string home_;
  // By key.
  std::map<std::string, proto::Job*> jobs_;
  // By path.
  std::map<std::string, proto::HubRevision> missing_;
};

}  // namespace quarry
