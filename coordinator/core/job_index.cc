#include "coordinator/core/job_index.h"

#include <algorithm>
#include <filesystem>
#include <limits>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/formats/remote.h"
#include "coordinator/core/state.h"

namespace muster::coordinator {
namespace {

constexpr int64_t kAfterAllOrders = std::numeric_limits<int64_t>::max();

std::string NormalPath(const std::string& path) {
  if (IsRemote(path)) return path.substr(0, path.find_last_not_of('/') + 1);
  return (std::filesystem::path(path) / "").lexically_normal();
}

// A token's name holds no space.
std::string RequestKey(const std::string& owner, const std::string& request_id) {
  return absl::StrCat(owner, " ", request_id);
}

}  // namespace

std::vector<JobIndex::Key> JobIndex::KeysOf(const Job& job) {
  const int64_t order = job.record.order();
  const v1::JobSpec& spec = job.record.spec();
  std::vector<Key> keys = {{Trait::kId, job.id(), order},
                           {Trait::kName, job.status().name(), order},
                           {Trait::kOutput, NormalPath(job.status().output_dir()), order}};
  if (!job.record.request_id().empty()) {
    keys.emplace_back(Trait::kRequest, RequestKey(job.status().owner(), job.record.request_id()), order);
  }
  for (const std::string& start : {spec.model().from(), spec.model().base(), spec.fork_from()}) {
    if (!start.empty()) keys.emplace_back(Trait::kStart, NormalPath(start), order);
  }
  return keys;
}

auto JobIndex::Matches(Trait trait, const std::string& value) const {
  return std::ranges::subrange(by_trait_.lower_bound({trait, value, 0}),
                               by_trait_.lower_bound({trait, value, kAfterAllOrders}));
}

int64_t JobIndex::Entry::generation() const {
  return job != nullptr ? job->generation().number() : archived_generation;
}

void JobIndex::Add(Job& job) {
  const Entry& entry = by_order_[job.record.order()] = {.id = job.id(), .job = &job};
  for (Key& key : KeysOf(job)) by_trait_[std::move(key)] = &entry;
}

void JobIndex::Archive(const Job& job) {
  by_order_.at(job.record.order()) = {.id = job.id(), .archived_generation = job.generation().number()};
}

void JobIndex::Remove(const Job& job) {
  by_order_.erase(job.record.order());
  for (const Key& key : KeysOf(job)) by_trait_.erase(key);
}

const JobIndex::Entry* JobIndex::SubmittedAs(const std::string& owner, const std::string& request_id) const {
  return Newest(Trait::kRequest, RequestKey(owner, request_id));
}

std::vector<Job*> JobIndex::WritingTo(const std::string& output_dir) const {
  return InMemory(Trait::kOutput, NormalPath(output_dir));
}

std::vector<Job*> JobIndex::StartingFrom(const std::string& checkpoint) const {
  return InMemory(Trait::kStart, NormalPath(checkpoint));
}

int64_t JobIndex::HighestGenerationIn(const std::string& output_dir) const {
  int64_t highest = 0;
  for (const auto& [key, entry] : Matches(Trait::kOutput, NormalPath(output_dir))) {
    highest = std::max(highest, entry->generation());
  }
  return highest;
}

const JobIndex::Entry* JobIndex::Newest(Trait trait, const std::string& value) const {
  const auto matches = Matches(trait, value);
  return matches.empty() ? nullptr : matches.back().second;
}

std::vector<Job*> JobIndex::InMemory(Trait trait, const std::string& value) const {
  std::vector<Job*> jobs;
  for (const auto& [key, entry] : Matches(trait, value)) {
    if (entry->job != nullptr) jobs.push_back(entry->job);
  }
  return jobs;
}

}  // namespace muster::coordinator
