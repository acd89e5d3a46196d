#include "coordinator/http/prometheus_text.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/field_value.h"
#include "common/base/json.h"
#include "common/base/version.h"
#include "prometheus/metric_family.h"
#include "prometheus/text_serializer.h"

namespace muster::coordinator {
namespace {

using PrometheusLabels = std::vector<prometheus::ClientMetric::Label>;

// The serializer escapes label values, and protobuf has made sure that they are UTF-8.
class Exposition {
 public:
  // A name that ends in _total is a counter's.
  void Add(std::string_view name, std::string_view help, PrometheusLabels labels, double value) {
    prometheus::MetricFamily& family = families_[name];
    if (family.name.empty()) {
      family.name = absl::StrCat("muster_", name);
      family.help = help;
      family.type = name.ends_with("_total") ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge;
    }
    prometheus::ClientMetric& sample = family.metric.emplace_back();
    sample.label = std::move(labels);
    sample.counter.value = sample.gauge.value = value;
  }

  // One sample for each value of the enum, zeros included, so that a rule sees a series rise and not appear.
  template <typename Enum, typename Count>
  void AddEach(std::string_view name, std::string_view help, const PrometheusLabels& labels, const char* label,
               const Count& count) {
    const auto& type = *google::protobuf::GetEnumDescriptor<Enum>();
    for (int i = 1; i < type.value_count(); ++i) {
      Add(name, help, With(labels, label, EnumName(*type.value(i))), count(static_cast<Enum>(type.value(i)->number())));
    }
  }

  static PrometheusLabels With(PrometheusLabels labels, std::string name, std::string value) {
    labels.push_back({std::move(name), std::move(value)});
    return labels;
  }

  std::string Text() && {
    std::vector<prometheus::MetricFamily> list;
    for (auto& [name, family] : families_) list.push_back(std::move(family));
    return prometheus::TextSerializer().Serialize(list);
  }

 private:
  // By a literal.
  std::map<std::string_view, prometheus::MetricFamily> families_;
};

void ExposeJob(const v1::Job& job, Exposition& out) {
  // Prometheus keeps the label `job` for its own use.
  const PrometheusLabels labels = {{"job_id", job.id()}, {"job_name", job.name()}, {"owner", job.owner()}};
  const auto add = [&](std::string_view name, std::string_view help, double value) {
    out.Add(name, help, labels, value);
  };
  out.AddEach<v1::JobState>("job_state", "1 for the state that the job is in.", labels, "state",
                            [&](v1::JobState state) { return state == job.state(); });
  out.AddEach<v1::RankHealth>("job_ranks", "Ranks, by health.", labels, "health", [&](v1::RankHealth health) {
    return std::ranges::count(job.ranks(), health, &v1::Rank::health);
  });
  out.AddEach<v1::Cause>("job_incidents_total", "Failures, by cause.", labels, "cause", [&](v1::Cause cause) {
    return std::ranges::count(job.incidents(), cause, &v1::Incident::cause);
  });
  double recovery_ms = 0;
  double steps_lost = 0;
  for (const v1::Incident& incident : job.incidents()) {
    recovery_ms += incident.recovery_ms();
    steps_lost += incident.steps_lost();
  }
  add("job_recovery_seconds_total", "Time spent recovering from failures.", recovery_ms / 1000);
  add("job_steps_lost_total", "Finished steps that had to be repeated.", steps_lost);
  add("job_step", "The last finished step. It falls in a rollback.", job.step());
  add("job_total_steps", "The length of the run, or 0 if that is not known.", job.total_steps());
  add("job_generation", "The number of the current placement.", job.generation());
  add("job_last_checkpoint_step", "The step of the newest committed checkpoint.", job.last_checkpoint_step());
  add("job_skipped_steps", "Steps skipped for a gradient that was not finite.", job.skipped_steps());
  add("job_warnings", "Things that need attention though training goes on.", job.warnings_size());
  if (job.step() == 0) return;
  if (job.step() > job.empty_steps()) add("job_loss", "The loss of the last step that had one.", job.loss());
  if (job.has_eval_loss()) add("job_eval_loss", "The loss of the newest evaluation.", job.eval_loss());
  add("job_loss_scale", "The last step's loss scale.", job.loss_scale());
  add("job_grad_norm", "The last step's global norm, before clipping.", job.grad_norm());
  add("job_step_seconds", "The length of recent steps.", job.step_seconds());
  add("job_tokens_per_second", "Tokens a second, without padding, over recent steps.", job.tokens_per_second());
  add("job_model_flops_per_second", "Model FLOP/s over all ranks.", job.model_flops_per_second());
  add("job_goodput_ratio", "The share of wall time that made kept steps.", job.goodput());
  add("job_remaining_seconds", "The time left, or 0 if that is not known.", job.remaining_seconds());
  for (const auto* part : FieldsOf(*v1::TimeSplit::descriptor())) {
    out.Add("job_time_ratio", "Where the ranks spend their time.",
            Exposition::With(labels, "part", std::string(part->name())),
            std::get<double>(GetValue(job.time_split(), *part)));
  }
}

void ExposeNode(const v1::Node& node, Exposition& out) {
  const PrometheusLabels labels = {{"node", node.name()}};
  out.Add("node_up", "0 if the node is lost.", labels, node.state() != v1::NODE_STATE_LOST);
  out.Add("node_cordoned", "1 if the node gets no new ranks.", labels, node.cordoned());
  out.Add("node_slots", "The node's slots.", labels, node.slots());
  out.Add("node_free_slots", "Slots that hold no rank.", labels, node.free_slots());
  out.Add("node_snapshot_bytes", "Memory that holds snapshots.", labels, node.snapshot_bytes());
}

}  // namespace

bool HasOwnSeries(const v1::Job& job, absl::Time now) {
  return job.end_time() == 0 || job.end_time() > absl::ToUnixSeconds(now - absl::Hours(1));
}

std::string PrometheusText(const v1::ListJobsResponse& all, std::span<const v1::Job* const> detailed,
                           const v1::ListNodesResponse& nodes) {
  Exposition out;
  out.Add("build_info", "The coordinator's release.", {{"version", Version()}}, 1);
  out.AddEach<v1::JobState>("jobs", "Jobs, by state.", {}, "state",
                            [&](v1::JobState state) { return std::ranges::count(all.jobs(), state, &v1::Job::state); });
  out.AddEach<v1::NodeState>("nodes", "Nodes, by state.", {}, "state", [&](v1::NodeState state) {
    return std::ranges::count(nodes.nodes(), state, &v1::Node::state);
  });
  for (const v1::Job* job : detailed) ExposeJob(*job, out);
  for (const v1::Node& node : nodes.nodes()) ExposeNode(node, out);
  return std::move(out).Text();
}

}  // namespace muster::coordinator
