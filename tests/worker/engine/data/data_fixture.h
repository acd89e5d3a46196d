// A job on files in a scratch folder, and its rows as plain vectors.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "common/job/resolve_data.h"
#include "tests/support/scratch.h"
#include "worker/engine/data/dataset.h"

namespace muster {

using Ids = std::vector<int32_t>;

inline Ids BytesOf(std::string_view text) {
  Ids ids;
  for (const char byte : text) ids.push_back(static_cast<uint8_t>(byte));
  return ids;
}

class DataFixture : public testing::Test {
 protected:
  DataFixture() {
    data_.set_seq_len(4);
    data_.set_shuffle(false);
    options_.cache_dir = dir_ / "cache";
  }

  // Writes a file that is both trained and evaluated on.
  std::filesystem::path AddFile(const std::string& name, std::string_view bytes) {
    AddEntry(dir_.Write(name, bytes));
    return dir_ / name;
  }

  void AddEntry(const std::filesystem::path& entry) {
    data_.add_train(entry.string());
    data_.add_eval(entry.string());
  }

  v1::JobSpec Resolved() const {
    v1::JobSpec spec = spec_;
    Diagnostics diagnostics;
    ResolveData(spec.mutable_data(), &diagnostics);
    if (!diagnostics.empty()) throw std::runtime_error(diagnostics.list().front().message);
    return spec;
  }

  absl::StatusOr<std::unique_ptr<Dataset>> Train() const { return OpenTrainData(Resolved(), options_); }
  absl::StatusOr<std::unique_ptr<Dataset>> Eval() const { return OpenEvalData(Resolved(), options_); }

  // Also checks MeasureRow against the row.
  static Row Read(const Dataset& dataset, int64_t cursor) {
    Row row = dataset.ReadRow(cursor);
    const int64_t targets = std::ranges::count_if(row.labels, [](int32_t id) { return id >= 0; });
    EXPECT_EQ(dataset.MeasureRow(cursor), (RowSize{std::ssize(row.tokens), targets}));
    return row;
  }

  // Every token of the documents, as evaluation sees them.
  Ids AllTokens() const {
    const auto eval = Must(Eval());
    Ids ids = {Read(*eval, 0).tokens.front()};
    for (int64_t cursor = 0; cursor < *eval->size(); ++cursor) {
      std::ranges::copy_if(Read(*eval, cursor).labels, std::back_inserter(ids), [](int32_t id) { return id >= 0; });
    }
    return ids;
  }

  ScratchDir dir_;
  v1::JobSpec spec_;
  v1::DataSpec& data_ = *spec_.mutable_data();
  PrepareOptions options_;
};

}  // namespace muster
