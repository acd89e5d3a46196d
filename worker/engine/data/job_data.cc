#include "worker/engine/data/job_data.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/job/step_samples.h"
#include "worker/engine/data/digest.h"

namespace muster {
namespace {

// One for each corpus.
std::vector<double> CorpusWeights(const v1::DataSpec& data, DataUse use) {
  if (use == DataUse::kEval || data.weights().empty()) return {1};
  return {data.weights().begin(), data.weights().end()};
}

absl::StatusOr<std::vector<std::vector<DataFile>>> FilesByCorpus(const v1::DataSpec& data, DataUse use,
                                                                 JobData::ListFiles list_files) {
  const auto& entries = use == DataUse::kTrain ? data.train() : data.eval();
  std::vector<std::vector<DataFile>> lists(CorpusWeights(data, use).size());
  if (entries.empty()) return absl::InvalidArgumentError("it names no files");
  if (lists.size() > 1 && lists.size() != entries.size())
    return absl::InvalidArgumentError("give one weight for each entry");
  for (int i = 0; i < entries.size(); ++i) {
    ASSIGN_OR_RETURN(const std::vector<DataFile> files, list_files(entries[i]));
    std::vector<DataFile>& list = lists[lists.size() > 1 ? i : 0];
    list.insert(list.end(), files.begin(), files.end());
  }
  return lists;
}

int64_t RawFileBytes(const std::vector<DataFile>& files) {
  int64_t bytes = 0;
  for (const DataFile& file : files) {
    std::error_code error;
    const uintmax_t size = file.kind == DataFile::Kind::kMegatron ? 0 : std::filesystem::file_size(file.path, error);
    if (!error) bytes += size;
  }
  return bytes;
}

absl::StatusOr<std::vector<Corpus>> OpenCorpora(const v1::JobSpec& spec, DataUse use, const PrepareOptions& options,
                                                JobData::ListFiles list_files) {
  ASSIGN_OR_RETURN(const auto lists, FilesByCorpus(spec.data(), use, list_files));
  std::vector<Corpus> corpora;
  // A blend reports its progress as a whole. Sizes are looked up only when there is work to do.
  std::vector<int64_t> bytes_before;
  PrepareOptions corpus_options = options;
  corpus_options.on_progress = [&](int64_t done, int64_t /*total*/) {
    if (bytes_before.empty()) {
      bytes_before = {0};
      for (const auto& files : lists) bytes_before.push_back(bytes_before.back() + RawFileBytes(files));
    }
    return !options.on_progress || options.on_progress(bytes_before[corpora.size()] + done, bytes_before.back());
  };
  TokenCache cache(spec, corpus_options);
  for (const auto& files : lists) {
    ASSIGN_OR_RETURN(Corpus corpus, Corpus::Open(files, spec, use, cache, options.mirrors));
    corpora.push_back(std::move(corpus));
  }
  return corpora;
}

int64_t SamplesInEpochs(double epochs, int64_t records) {
  // 0.29 * 100 is a hair below 29 in binary.
  return static_cast<int64_t>(std::min<double>(epochs * records * (1 + 0x1p-50), kMaxSamples));
}

}  // namespace

absl::StatusOr<std::unique_ptr<JobData>> JobData::Open(const v1::JobSpec& spec, DataUse use,
                                                       const PrepareOptions& options) {
  return Open(spec, use, options,
              [&](const std::string& entry) { return MatchDataFiles(entry, spec.data(), use == DataUse::kTrain); });
}

absl::StatusOr<std::unique_ptr<JobData>> JobData::Open(const v1::JobSpec& spec, DataUse use,
                                                       const PrepareOptions& options, ListFiles list_files) {
  if (use == DataUse::kEval && spec.data().has_eval_fraction()) {
    ASSIGN_OR_RETURN(const auto train, Open(spec, DataUse::kTrain, options, list_files));
    return train->HeldOut(spec);
  }
  absl::StatusOr<std::vector<Corpus>> corpora = OpenCorpora(spec, use, options, list_files);
  RETURN_IF_ERROR(WithContext(corpora.status(), use == DataUse::kTrain ? "data.train" : "data.eval"));
  for (const Corpus& corpus : *corpora) {
    if (!spec.data().has_eval_fraction() || corpus.records() > 1) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("data.eval_fraction: ", corpus.files().front().path.string(),
                     " gives one record, which cannot be split; add data, or remove the key"));
  }
  auto data = std::make_unique<JobData>(std::make_shared<std::vector<Corpus>>(*std::move(corpora)), spec, use);
  if (data->size() != 0) return data;
  return absl::InvalidArgumentError(absl::StrCat(
      "train.epochs: ", spec.train().epochs(), " passes over ", data->CountRecords(0),
      " records leave no sample after data.start_sample and data.skip; train for longer, or leave out less"));
}

JobData::JobData(std::shared_ptr<const std::vector<Corpus>> corpora, const v1::JobSpec& spec, DataUse use)
    : corpora_(std::move(corpora)),
      is_held_out_(use == DataUse::kEval && spec.data().has_eval_fraction()),
      blend_(CorpusWeights(spec.data(), use)),
      kept_(use == DataUse::kTrain ? spec.data() : v1::DataSpec::default_instance()) {
  int64_t records = 0;
  for (const Corpus& corpus : *corpora_) {
    splits_.emplace_back(corpus.records(), spec.data().eval_fraction(), spec.seed());
    records += CountRecords(splits_.size() - 1);
  }
  if (use == DataUse::kEval) {
    size_ = spec.eval().max_rows() > 0 ? std::min(records, spec.eval().max_rows()) : records;
    return;
  }
  if (spec.data().shuffle()) shuffle_seed_ = spec.seed();
  if (spec.train().has_epochs()) size_ = kept_.CountBelow(SamplesInEpochs(spec.train().epochs(), records));
  if (!spec.train().has_tokens()) return;
  const std::vector<double> weights = CorpusWeights(spec.data(), use);
  double row_tokens = 0;
  for (size_t i = 0; i < weights.size(); ++i) row_tokens += weights[i] * corpora_->at(i).MeanRecordTokens();
  row_tokens /= std::reduce(weights.begin(), weights.end());
  // A blend's mean may be rounded to just below that of its parts.
  const double rows = std::ceil(static_cast<double>(spec.train().tokens()) / row_tokens * (1 - 1e-14));
  rows_for_tokens_ = static_cast<int64_t>(std::min<double>(rows, kMaxSamples));
}

std::unique_ptr<JobData> JobData::HeldOut(const v1::JobSpec& spec) const {
  return std::make_unique<JobData>(corpora_, spec, DataUse::kEval);
}

int64_t JobData::CountRecords(size_t corpus) const {
  return is_held_out_ ? splits_[corpus].held_out() : splits_[corpus].kept();
}

std::optional<JobData::Place> JobData::Locate(int64_t cursor) const {
  if (size_ && cursor >= *size_) return std::nullopt;
  if (is_held_out_) {
    size_t corpus = 0;
    int64_t index = cursor;
    while (index >= CountRecords(corpus)) index -= CountRecords(corpus++);
    return Place{cursor, &corpora()[corpus], 0, splits_[corpus].HeldOutAt(index)};
  }
  const int64_t sample = kept_.SampleAt(cursor);
  const Blend::Draw draw = blend_.At(sample);
  const int64_t records = CountRecords(draw.corpus);
  const int64_t epoch = draw.index / records;
  int64_t index = draw.index % records;
  if (shuffle_seed_) index = Permute(index, records, ShuffleKey(*shuffle_seed_, draw.corpus, epoch));
  return Place{sample, &corpora()[draw.corpus], epoch, splits_[draw.corpus].KeptAt(index)};
}

Row JobData::ReadRow(int64_t cursor) const {
  const Place place = Locate(cursor).value();
  return place.corpus->Read(place.record);
}

RowSize JobData::MeasureRow(int64_t cursor) const {
  const Place place = Locate(cursor).value();
  return place.corpus->Measure(place.record);
}

std::string JobData::fingerprint() const {
  DataDigest digest;
  for (const Corpus& corpus : *corpora_) digest.AddNumber(corpus.digest());
  return digest.hex();
}

absl::StatusOr<std::unique_ptr<Dataset>> OpenTrainData(const v1::JobSpec& spec, const PrepareOptions& options) {
  return JobData::Open(spec, DataUse::kTrain, options);
}

absl::StatusOr<std::unique_ptr<Dataset>> OpenEvalData(const v1::JobSpec& spec, const PrepareOptions& options) {
  return JobData::Open(spec, DataUse::kEval, options);
}

int64_t LongestRow(const v1::JobSpec& spec) {
  const int64_t seq_len = spec.data().seq_len();
  const int64_t longest =
      spec.data().chat().truncate() ? seq_len : std::max<int64_t>(seq_len, spec.model().max_positions());
  return spec.has_dpo() ? 2 * longest : longest;
}

int64_t TotalSteps(const v1::JobSpec& spec, const Dataset& train) { return LastStepOfRun(spec, train.length()); }

}  // namespace muster
