#include "common/model/data_schedule.h"

#include <utility>
#include <vector>

#include "gmock/gmock.h"

namespace muster {
namespace {

// Plays the schedule with lists in place of sums, and returns the terms in the order in which they are added.
std::vector<std::vector<std::pair<int, int64_t>>> PlayedTerms(const DataSchedule& schedule, int ranks) {
  std::vector<std::vector<std::pair<int, int64_t>>> terms, sums(ranks), handed(ranks);
  for (int64_t pass = 0; pass < schedule.passes(); ++pass) {
    auto arriving = handed;
    for (int rank = 0; rank < ranks; ++rank) {
      const DataSchedule::Work work = schedule.At(rank, pass);
      if (work.idle) continue;
      if (work.takes_over) sums[rank] = handed[rank];
      const auto [logical_rank, index] = schedule.MicroBatchesOf(rank)[pass];
      sums[rank].emplace_back(logical_rank, index);
      if (work.hands_over) arriving[rank - 1] = std::exchange(sums[rank], {});
      if (work.ends_term) terms.push_back(std::exchange(sums[rank], {}));
    }
    handed = arriving;
  }
  return terms;
}

TEST(DataScheduleTest, FewerRanksAddTheSameTermsInTheFewestPasses) {
  for (int logical = 1; logical <= 9; ++logical) {
    for (int micro_batches = 1; micro_batches <= 6; ++micro_batches) {
      for (const bool each : {false, true}) {
        const auto expected = PlayedTerms({logical, logical, micro_batches, each}, logical);
        ASSERT_EQ(expected.size(), logical * (each ? micro_batches : 1));
        for (int ranks = 1; ranks < logical; ++ranks) {
          const DataSchedule schedule(ranks, logical, micro_batches, each);
          ASSERT_EQ(PlayedTerms(schedule, ranks), expected) << ranks << " for " << logical << " x " << micro_batches;
          ASSERT_LT(schedule.passes() * ranks, logical * micro_batches + ranks);
        }
      }
    }
  }
}

}  // namespace
}  // namespace muster
