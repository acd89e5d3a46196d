// Finds jobs by what never changes in them, so that no question costs a look at all that have ever been submitted.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

namespace muster::coordinator {

struct Job;

class JobIndex {
 public:
  void Add(Job& job);
  void Remove(const Job& job);

  // By order of submission.
  const std::map<int64_t, Job*>& all() const { return by_order_; }
  int64_t last_order() const { return by_order_.empty() ? 0 : by_order_.rbegin()->first; }

  // These give null if there is none.
  Job* NewestNamed(const std::string& name) const { return Newest(Trait::kName, name); }
  Job* SubmittedAs(const std::string& owner, const std::string& request_id) const;
  // These take any spelling of the path, and give the oldest first.
  std::vector<Job*> WritingTo(const std::string& output_dir) const;
  std::vector<Job*> StartingFrom(const std::string& checkpoint) const;

 private:
  enum class Trait { kName, kRequest, kOutput, kStart };
  // The last part is the job's order.
  using Key = std::tuple<Trait, std::string, int64_t>;

  static std::vector<Key> KeysOf(const Job& job);
  Job* Newest(Trait trait, const std::string& value) const;
  std::vector<Job*> All(Trait trait, const std::string& value) const;

  std::map<int64_t, Job*> by_order_;
  std::map<Key, Job*> by_trait_;
};

}  // namespace muster::coordinator
