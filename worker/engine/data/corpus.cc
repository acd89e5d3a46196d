#include "worker/engine/data/corpus.h"

#include <algorithm>
#include <limits>
#include <stdexcept>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "worker/engine/data/digest.h"

namespace muster {
namespace {

// Token files can hold terabytes and are opened at every recovery, so their digest covers only their size and these.
constexpr int64_t kDigestStretches = 32;
constexpr int64_t kDigestStretchIds = 1024;

void ThrowOnBadRow(const absl::Status& status) {
  if (absl::IsUnavailable(status)) throw UnverifiedRow(std::string(status.message()));
  if (!status.ok()) throw std::runtime_error(std::string(status.message()));
}

}  // namespace

absl::StatusOr<Corpus> Corpus::Open(std::vector<DataFile> files, const v1::JobSpec& spec, DataUse use,
                                    TokenCache& cache, const JobMirrors& mirrors) {
  Corpus corpus;
  corpus.files_ = std::move(files);
  corpus.seq_len_ = spec.data().seq_len();
  corpus.record_conversations_ = spec.has_dpo() ? 2 : 1;
  corpus.conversation_limit_ = static_cast<int32_t>(LongestRow(spec) / corpus.record_conversations_);
  corpus.vocab_ = spec.model().has_vocab() ? spec.model().vocab() : std::numeric_limits<int32_t>::max();
  corpus.end_token_ = spec.data().eod_id();
  corpus.reset_documents_ = spec.data().reset_documents();
  RETURN_IF_ERROR(corpus.OpenFiles(cache, mirrors));
  if (use == DataUse::kTrain) {
    corpus.stride_ = corpus.seq_len_ + 1;
    corpus.packed_records_ = corpus.tokens_ / corpus.stride_;
  } else {
    corpus.stride_ = corpus.seq_len_;
    corpus.packed_records_ = (std::max<int64_t>(corpus.tokens_ - 1, 0) + corpus.stride_ - 1) / corpus.stride_;
  }
  RETURN_IF_ERROR(corpus.CheckHasTargets());
  return corpus;
}

absl::Status Corpus::OpenFiles(TokenCache& cache, const JobMirrors& mirrors) {
  DataDigest digest;
  std::vector<DataFile> raw;
  std::ranges::copy_if(files_, std::back_inserter(raw),
                       [](const DataFile& file) { return file.kind != DataFile::Kind::kMegatron; });
  if (!raw.empty()) {
    ASSIGN_OR_RETURN(store_, cache.Open(raw));
    conversations_ = store_->file_starts().back().conversations;
    digest.AddNumber(store_->summary().text_digest);
    digest.AddNumber(store_->summary().conversation_digest);
  }
  for (size_t i = 0; i < files_.size(); ++i) {
    if (files_[i].kind != DataFile::Kind::kMegatron) {
      AddSegment(store_->Text(stored_files_.size()), i);
      stored_files_.push_back(i);
      contents_.push_back({.digest = store_->file_starts()[stored_files_.size()].digest});
      continue;
    }
    RETURN_IF_ERROR(OpenTokenFile(i, mirrors.Holds(files_[i].path), digest));
  }
  digest_ = digest.value();
  return absl::OkStatus();
}

absl::Status Corpus::OpenTokenFile(size_t index, bool mirrored, DataDigest& digest) {
  const std::filesystem::path& path = files_[index].path;
  if (mirrored) {
    ASSIGN_OR_RETURN(held_mirrors_.emplace_back(), HoldFile(path));
  }
  const FileStamp stamp = FileStamp::Of(path, mirrored);
  ASSIGN_OR_RETURN(MegatronFile file, OpenMegatron(path));
  DataDigest own;
  own.AddNumber(file.bin.size());
  for (const TokenSpan& span : file.spans) {
    AddSegment(span, index);
    own.AddNumber(span.data - file.bin.data());
    own.AddNumber(span.size);
    own.AddNumber(static_cast<uint64_t>(span.type));
  }
  digest.AddNumber(tokens_);
  for (const TokenSpan& span : SampleSpans(file, kDigestStretches, kDigestStretchIds)) {
    const std::string_view sample(span.data, span.size * TokenWidth(span.type));
    digest.AddBytes(sample);
    own.AddBytes(sample);
  }
  contents_.push_back({own.value(), std::make_unique<BlockCheck>(path, mirrored, stamp, file.bin.view())});
  token_files_.push_back(std::move(file));
  return absl::OkStatus();
}

void Corpus::AddSegment(const TokenSpan& span, size_t file) {
  if (span.size > 0) segments_.push_back({tokens_, span, file});
  tokens_ += span.size;
}

absl::Status Corpus::CheckHasTargets() const {
  if (packed_records_ > 0 || (conversations_ > 0 && store_->summary().earliest_answer <= conversation_limit_)) {
    return absl::OkStatus();
  }
  std::string name = files_.front().path.string();
  if (files_.size() > 1) absl::StrAppend(&name, " and ", files_.size() - 1, " more files");
  if (conversations_ == 0 && tokens_ < 2) {
    return absl::InvalidArgumentError(absl::StrCat("there is no text in ", name, "; add some, or name other files"));
  }
  if (conversations_ == 0) {
    return absl::InvalidArgumentError(absl::StrCat("the ", tokens_, " tokens in ", name,
                                                   " are too few for one record of data.seq_len + 1 = ", seq_len_ + 1,
                                                   "; add data, or lower data.seq_len to ", tokens_ - 1, " or less"));
  }
  const int64_t earliest = store_->summary().earliest_answer;
  const std::string reason =
      earliest == TokenStore::Summary().earliest_answer
          ? "none has an assistant's turn, and only those are trained on"
          : absl::StrCat("data.seq_len is ", seq_len_, " and the earliest answer starts at token ", earliest,
                         "; raise data.seq_len well above that");
  return absl::InvalidArgumentError(
      absl::StrCat("no conversation of the ", conversations_, " in ", name, " has a supervised token: ", reason));
}

std::vector<Corpus::Segment>::const_iterator Corpus::SegmentAt(int64_t token) const {
  return std::ranges::upper_bound(segments_, token, {}, &Segment::start) - 1;
}

void Corpus::CopyTokens(int64_t first, int64_t count, int32_t* out) const {
  for (auto segment = SegmentAt(first); count > 0; ++segment) {
    const int64_t offset = first - segment->start;
    const int64_t taken = std::min(count, segment->span.size - offset);
    const TokenSpan& span = segment->span;
    const auto read = [&] { return span.Read(offset, taken, vocab_, files_[segment->file].path, out); };
    const std::string_view bytes(span.data + offset * TokenWidth(span.type), taken * TokenWidth(span.type));
    BlockCheck* check = contents_[segment->file].check.get();
    ThrowOnBadRow(check == nullptr ? read() : check->Read(bytes, read));
    first += taken;
    count -= taken;
    out += taken;
  }
}

Row Corpus::Read(int64_t record) const {
  if (record < packed_records_) return ReadPacked(record);
  Row row;
  for (int i = 0; i < record_conversations_; ++i) AppendConversation(ConversationOf(record, i), FileOf(record), row);
  return row;
}

Row Corpus::ReadPacked(int64_t record) const {
  const int64_t size = Measure(record).tokens;
  Row row{.tokens = std::vector<int32_t>(size + 1), .positions = std::vector<int32_t>(size)};
  CopyTokens(record * stride_, size + 1, row.tokens.data());
  row.labels.assign(row.tokens.begin() + 1, row.tokens.end());
  row.tokens.pop_back();
  for (int64_t t = 1; t < size; ++t) {
    row.positions[t] = reset_documents_ && row.tokens[t - 1] == end_token_ ? 0 : row.positions[t - 1] + 1;
  }
  return row;
}

Conversation Corpus::ConversationOf(int64_t record, int index) const {
  return store_->GetConversation((record - packed_records_) * record_conversations_ + index);
}

void Corpus::AppendConversation(const Conversation& conversation, const std::filesystem::path& file, Row& row) const {
  const TokenSpan ids{reinterpret_cast<const char*>(conversation.tokens()), conversation.size(), TokenType::kI32};
  const size_t first = row.tokens.size();
  const int32_t size = std::min(conversation.size(), conversation_limit_);
  row.tokens.resize(first + size);
  row.labels.resize(first + size, -1);
  for (int32_t position = 0; position < size; ++position) row.positions.push_back(position);
  ThrowOnBadRow(ids.Read(0, size, vocab_, file, row.tokens.data() + first));
  for (int32_t i = 0; i < conversation.stretches() && conversation.stretch_start(i) <= size; ++i) {
    const int32_t start = conversation.stretch_start(i);
    const int32_t end = std::min(conversation.stretch_end(i), size + 1);
    ThrowOnBadRow(ids.Read(start, end - start, vocab_, file, row.labels.data() + first + start - 1));
  }
}

RowSize Corpus::Measure(int64_t record) const {
  if (record < packed_records_) {
    const int64_t size = std::min<int64_t>(seq_len_, tokens_ - 1 - record * stride_);
    return {.tokens = size, .targets = size};
  }
  RowSize row;
  for (int index = 0; index < record_conversations_; ++index) {
    const Conversation conversation = ConversationOf(record, index);
    const int32_t size = std::min(conversation.size(), conversation_limit_);
    row.tokens += size;
    for (int32_t i = 0; i < conversation.stretches(); ++i) {
      row.targets += std::max(0, std::min(conversation.stretch_end(i), size + 1) - conversation.stretch_start(i));
    }
  }
  return row;
}

const std::filesystem::path& Corpus::FileOf(int64_t record) const {
  if (record < packed_records_) return files_[SegmentAt(record * stride_)->file].path;
  const auto starts = store_->file_starts();
  const auto next = std::ranges::upper_bound(starts, (record - packed_records_) * record_conversations_, {},
                                             &TokenStore::FileStart::conversations);
  return files_[stored_files_[next - starts.begin() - 1]].path;
}

double Corpus::MeanRecordTokens() const {
  int64_t tokens = packed_records_ > 0 ? (packed_records_ - 1) * seq_len_ : 0;
  for (int64_t record = std::max<int64_t>(packed_records_ - 1, 0); record < records(); ++record) {
    tokens += Measure(record).tokens;
  }
  return static_cast<double>(tokens) / static_cast<double>(records());
}

Corpus::Counts Corpus::Count(int64_t records) const {
  Counts counts{.documents = conversations_ + (store_ ? store_->summary().documents : 0), .tokens = tokens_};
  for (const MegatronFile& file : token_files_) counts.documents += file.documents;
  if (const int64_t packed = std::min(records, packed_records_); packed > 0) {
    counts.targets = (packed - 1) * seq_len_ + Measure(packed - 1).targets;
  }
  for (int64_t record = packed_records_; record < this->records(); ++record) {
    int32_t size = 0;
    for (int i = 0; i < record_conversations_; ++i) {
      counts.tokens += ConversationOf(record, i).size();
      size = std::max(size, ConversationOf(record, i).size());
    }
    if (record >= records) continue;
    const int64_t targets = Measure(record).targets;
    counts.targets += targets;
    counts.truncated_records += size > conversation_limit_ + 1 ? 1 : 0;
    counts.records_without_targets += targets == 0 ? 1 : 0;
  }
  return counts;
}

}  // namespace muster
