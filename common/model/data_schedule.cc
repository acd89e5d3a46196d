#include "common/model/data_schedule.h"

namespace muster {

DataSchedule::DataSchedule(int ranks, int logical_ranks, int64_t micro_batches, bool term_per_micro_batch)
    : ranks_(ranks),
      logical_ranks_(logical_ranks),
      term_length_(term_per_micro_batch ? 1 : micro_batches),
      all_micro_batches_(logical_ranks * micro_batches),
      passes_((all_micro_batches_ + ranks - 1) / ranks) {}

DataSchedule::Work DataSchedule::At(int rank, int64_t pass) const {
  const int64_t place = rank * passes_ + pass;
  if (place >= all_micro_batches_) return {};
  const int64_t first = place - place % term_length_;
  // How much of the term lies in the stretch after the one that holds its first place.
  const int64_t beyond = first + term_length_ - (first / passes_ + 1) * passes_;
  Work work{.idle = false, .index = place - first};
  if (beyond > 0 && first / passes_ < rank) {
    work.index = pass;
    work.hands_over = pass == beyond - 1;
  } else if (beyond > 0) {
    work.index += beyond;
    work.takes_over = place == first;
  }
  work.ends_term = work.index == term_length_ - 1;
  return work;
}

std::vector<DataSchedule::MicroBatch> DataSchedule::MicroBatchesOf(int rank) const {
  const auto place_of_term = [&](int of_rank, int64_t pass) { return (of_rank * passes_ + pass) / term_length_; };
  std::vector<int64_t> numbers(all_micro_batches_ / term_length_);
  int64_t ended = 0;
  for (int64_t pass = 0; pass < passes_; ++pass) {
    for (int other = 0; other < ranks_; ++other) {
      if (At(other, pass).ends_term) numbers[place_of_term(other, pass)] = ended++;
    }
  }
  std::vector<MicroBatch> own(passes_);
  for (int64_t pass = 0; pass < passes_; ++pass) {
    const Work work = At(rank, pass);
    if (work.idle) continue;
    const int64_t term = numbers[place_of_term(rank, pass)];
    own[pass] = {static_cast<int>(term % logical_ranks_), term / logical_ranks_ + work.index};
  }
  return own;
}

DataSchedule DataScheduleOf(const Layout& layout, int64_t micro_batches) {
  return {layout.data, layout.logical_ranks(), micro_batches, layout.zero >= 2 && layout.logical_shards() > 1};
}

}  // namespace muster
