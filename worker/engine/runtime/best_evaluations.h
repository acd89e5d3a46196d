// Which evaluations get a checkpoint, for checkpoint.keep_best.
#pragma once

#include <cmath>
#include <iterator>
#include <set>

namespace muster {

// It knows only one generation's. One that is among a run's best is among those too, and retention does the rest.
class BestEvaluations {
 public:
  explicit BestEvaluations(int count) : count_(count) {}

  // Whether it is among the best so far. Of two that are equal, the earlier is better.
  bool Add(double loss) {
    if (!std::isfinite(loss)) return false;
    const auto added = losses_.insert(loss);
    if (std::ssize(losses_) <= count_) return true;
    const bool worst = std::next(added) == losses_.end();
    losses_.erase(std::prev(losses_.end()));
    return !worst;
  }

 private:
  int count_;
  std::multiset<double> losses_;
};

}  // namespace muster
