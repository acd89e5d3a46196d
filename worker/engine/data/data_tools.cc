#include "worker/engine/data/data_tools.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/base/text_file.h"
#include "common/job/step_samples.h"
#include "worker/engine/data/job_data.h"
#include "worker/engine/tokenizer/tokenizer.h"
#include "worker/engine/tokenizer/unicode.h"

namespace muster {
namespace {

// A bar on a terminal, and otherwise a line now and then. Quick work prints nothing.
class TokenizingProgress {
 public:
  TokenizingProgress() = default;
  TokenizingProgress(const TokenizingProgress&) = delete;
  TokenizingProgress& operator=(const TokenizingProgress&) = delete;
  ~TokenizingProgress() {
    if (bar_shown_) std::fputs("\r\x1B[K", stderr);
  }

  void Show(int64_t done, int64_t total) {
    const absl::Time now = absl::Now();
    if (now < next_) return;
    next_ = now + (terminal_ ? absl::Milliseconds(100) : absl::Seconds(10));
    const double share = total > 0 ? std::min(1.0, static_cast<double>(done) / total) : 1;
    const std::string counts = absl::StrFormat("%3.0f%% of %.1f MiB", 100 * share, total / 1048576.0);
    if (!terminal_) {
      absl::FPrintF(stderr, "Tokenising: %s\n", counts);
      return;
    }
    constexpr int kWidth = 30;
    absl::FPrintF(stderr, "\rTokenising [%-*s] %s\x1B[K", kWidth, std::string(static_cast<size_t>(share * kWidth), '='),
                  counts);
    bar_shown_ = true;
  }

 private:
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  bool bar_shown_ = false;
  absl::Time next_ = absl::Now() + absl::Milliseconds(300);
};

absl::StatusOr<std::unique_ptr<JobData>> OpenWithProgress(const v1::JobSpec& spec, DataUse use,
                                                          const std::string& cache_dir) {
  TokenizingProgress progress;
  const auto show = [&](int64_t done, int64_t total) {
    progress.Show(done, total);
    return true;
  };
  return JobData::Open(spec, use, {.cache_dir = cache_dir, .on_progress = show});
}

void DescribeCorpus(const Corpus& corpus, const char* use, int64_t rows, v1::PrepareDataResult::Corpus* result) {
  const Corpus::Counts counts = corpus.Count(rows);
  result->set_use(use);
  for (const DataFile& file : corpus.files()) result->add_files(RepairUtf8(file.path.native()));
  result->set_documents(counts.documents);
  result->set_tokens(counts.tokens);
  result->set_supervised_tokens(counts.targets);
  result->set_rows(rows);
  result->set_truncated_rows(counts.truncated_records);
  result->set_unsupervised_rows(counts.records_without_targets);
}

// Gives the held-out rows a line of their own. Documents and tokens stay counted with their files.
void MoveHeldOutRows(const JobData& held_out, v1::PrepareDataResult& result) {
  v1::PrepareDataResult::Corpus& eval = *result.add_corpora();
  eval.set_use("eval");
  int64_t cursor = 0;
  for (int i = 0; i < std::ssize(held_out.corpora()); ++i) {
    v1::PrepareDataResult::Corpus& train = *result.mutable_corpora(i);
    eval.mutable_files()->MergeFrom(train.files());
    train.set_rows(train.rows() - held_out.CountRecords(i));
    for (const int64_t end = std::min(cursor + held_out.CountRecords(i), held_out.size().value()); cursor < end;
         ++cursor) {
      const int64_t targets = held_out.MeasureRow(cursor).targets;
      train.set_supervised_tokens(train.supervised_tokens() - targets);
      eval.set_supervised_tokens(eval.supervised_tokens() + targets);
    }
  }
  eval.set_rows(cursor);
}

// The end token of `bytes`, which has no text, is spelled out.
std::string RowText(std::span<const int32_t> tokens, const Tokenizer& tokenizer, int32_t end_token) {
  if (!tokenizer.Decode({&end_token, 1}).empty()) return tokenizer.Decode(tokens);
  std::string text;
  while (true) {
    const size_t end = std::ranges::find(tokens, end_token) - tokens.begin();
    text += tokenizer.Decode(tokens.first(end));
    if (end == tokens.size()) return text;
    text += "<eod>";
    tokens = tokens.subspan(end + 1);
  }
}

}  // namespace

absl::StatusOr<v1::PrepareDataResult> PrepareData(const v1::PrepareDataRequest& request) {
  const v1::JobSpec& spec = request.spec();
  v1::PrepareDataResult result;
  result.set_cache_dir(request.cache_dir());
  ASSIGN_OR_RETURN(const auto train, OpenWithProgress(spec, DataUse::kTrain, request.cache_dir()));
  for (const Corpus& corpus : train->corpora()) DescribeCorpus(corpus, "train", corpus.records(), result.add_corpora());
  result.set_total_steps(TotalSteps(spec, *train));
  if (spec.data().has_eval_fraction()) MoveHeldOutRows(*train->HeldOut(spec), result);
  if (spec.data().eval().empty()) return result;
  ASSIGN_OR_RETURN(const auto eval, OpenWithProgress(spec, DataUse::kEval, request.cache_dir()));
  DescribeCorpus(eval->corpora().front(), "eval", *eval->size(), result.add_corpora());
  return result;
}

absl::StatusOr<v1::ShowDataResult> ShowData(const v1::ShowDataRequest& request) {
  const v1::JobSpec& spec = request.spec();
  ASSIGN_OR_RETURN(const auto data, OpenWithProgress(spec, DataUse::kTrain, request.cache_dir()));
  const int64_t steps = std::min(TotalSteps(spec, *data), kMaxSamples / spec.train().global_batch());
  if (request.step() < 1 || request.step() > steps) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the job has no step %d; choose one from 1 to %d", request.step(), steps));
  }
  ASSIGN_OR_RETURN(const auto tokenizer, LoadTokenizer(spec.data()));
  v1::ShowDataResult result;
  result.set_step(request.step());
  const int64_t first = CursorBeforeStep(spec, request.step());
  const int64_t batch = BatchSizesOf(spec).RowsAfter(request.step() - 1);
  for (int64_t cursor = first; cursor < first + batch; ++cursor) {
    const std::optional<JobData::Place> place = data->Locate(cursor);
    if (!place) break;
    Row row;
    try {
      row = data->ReadRow(cursor);
    } catch (const std::runtime_error& bad_id) {
      return absl::InvalidArgumentError(bad_id.what());
    }
    v1::ShowDataResult::Sample& sample = *result.add_samples();
    sample.set_sample(place->sample);
    sample.set_epoch(place->epoch);
    sample.set_file(RepairUtf8(place->corpus->FileOf(place->record).native()));
    sample.set_record(place->record);
    sample.set_text(RowText(row.tokens, *tokenizer, spec.data().eod_id()));
    sample.mutable_tokens()->Assign(row.tokens.begin(), row.tokens.end());
    sample.mutable_labels()->Assign(row.labels.begin(), row.labels.end());
  }
  return result;
}

}  // namespace muster
