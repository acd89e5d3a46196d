#include "worker/engine/runtime/reference_scores.h"

#include <chrono>
#include <cmath>
#include <cstring>

#include "spdlog/spdlog.h"
#include "worker/engine/runtime/errors.h"
#include "worker/engine/runtime/job_config.h"

namespace muster {

ReferenceScores::ReferenceScores(std::string* table, const JobData& data) : table_(table), data_(&data) {
  for (const Corpus& corpus : data.corpora()) starts_.push_back(starts_.back() + corpus.records());
  // Four of these bytes are a NaN.
  table->resize(starts_.back() * sizeof(PairScores), '\xFF');
}

int64_t ReferenceScores::RecordOf(int64_t cursor) const {
  const JobData::Place place = data_->Locate(cursor).value();
  return starts_[place.corpus - data_->corpora().data()] + place.record;
}

PairScores ReferenceScores::OfRecord(int64_t record) const {
  PairScores scores;
  std::memcpy(scores.data(), table_->data() + record * sizeof(scores), sizeof(scores));
  return scores;
}

PairScores ReferenceScores::At(int64_t cursor) const { return OfRecord(RecordOf(cursor)); }

std::vector<int64_t> ReferenceScores::Missing(int64_t first, int64_t end) const {
  int64_t unvisited = 0;
  for (size_t corpus = 0; corpus < data_->corpora().size(); ++corpus) unvisited += data_->CountRecords(corpus);
  std::vector<bool> visited(starts_.back());
  std::vector<int64_t> cursors;
  for (int64_t cursor = first; cursor < end && unvisited > 0; ++cursor) {
    const int64_t record = RecordOf(cursor);
    if (visited[record]) continue;
    visited[record] = true;
    --unvisited;
    if (std::isnan(OfRecord(record)[0])) cursors.push_back(cursor);
  }
  return cursors;
}

void ReferenceScores::Score(const std::vector<int64_t>& cursors, Trainer& trainer) const {
  using Clock = std::chrono::steady_clock;
  const SampleSource all = ToSampleSource(*data_);
  const SampleSource rows{.size = std::ssize(cursors),
                          .measure = [&](int64_t row) { return all.measure(cursors[row]); },
                          .read = [&](int64_t row) { return all.read(cursors[row]); }};
  const Clock::time_point start = Clock::now();
  Clock::time_point next_log;
  for (int64_t row = 0; row < *rows.size;) {
    if (trainer.mesh().rank() == 0 && Clock::now() >= next_log) {
      spdlog::info("scoring pair {} of {} with the first weights", row + 1, *rows.size);
      next_log = Clock::now() + std::chrono::seconds(10);
    }
    for (const PairScores& scores : trainer.ScorePairs(rows, row)) {
      if (!std::isfinite(scores[0] + scores[1])) {
        throw FatalError(
            fmt::format("dpo: the first weights give no finite score to sample {}; use a wider train.precision",
                        data_->Locate(cursors[row]).value().sample));
      }
      std::memcpy(table_->data() + RecordOf(cursors[row++]) * sizeof(scores), scores.data(), sizeof(scores));
    }
  }
  if (trainer.mesh().rank() != 0 || cursors.empty()) return;
  spdlog::info("scored {} pairs with the first weights in {:.2f} s", cursors.size(),
               std::chrono::duration<double>(Clock::now() - start).count());
}

}  // namespace muster
