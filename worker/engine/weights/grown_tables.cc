#include "worker/engine/weights/grown_tables.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>
#include <vector>

#include "common/formats/model_tensors.h"

namespace muster {
namespace {

constexpr int64_t kAveragedBlockElements = int64_t{1} << 20;

// The stored slices come first, and then one for the new rows of each table.
class GrownSource final : public Source {
 public:
  explicit GrownSource(std::unique_ptr<Source> stored) : stored_(std::move(stored)), slices_(stored_->slices()) {}

  void Grow(const ModelTensor& table, int64_t old_rows) {
    Slice added = WholeTensor(table.name(), table.shape);
    for (Slice& slice : slices_) {
      if (slice.name == added.name) slice.shape = table.shape;
    }
    added.box_start.front() = old_rows;
    added.box_size.front() -= old_rows;
    added.flat_size = ElementCount(added.box_size);
    slices_.push_back(std::move(added));
  }

  const std::vector<Slice>& slices() const override { return slices_; }

  void Read(size_t index, int64_t start, std::span<float> out) override {
    if (index < stored_->slices().size()) return stored_->Read(index, start, out);
    std::vector<float>& mean = means_[index];
    if (mean.empty()) mean = MeanOfOldRows(slices_.at(index));
    for (size_t at = 0; at < out.size(); ++at) out[at] = mean[(start + at) % mean.size()];
  }

 private:
  std::vector<float> MeanOfOldRows(const Slice& added) {
    const int64_t rows = added.box_start.front();
    const int64_t width = ElementCount(added.shape) / added.shape.front();
    std::vector<int64_t> old_shape = added.shape;
    old_shape.front() = rows;
    const Slice table = WholeTensor(added.name, old_shape);
    std::vector<double> sums(width);
    std::vector<float> block;
    for (int64_t start = 0; start < table.flat_size; start += kAveragedBlockElements) {
      block.resize(std::min(kAveragedBlockElements, table.flat_size - start));
      FillPlan plan({SubSlice(table, start, std::ssize(block))});
      for (const Piece& piece : plan.Take(stored_->slices())) CopyPiece(piece, *stored_, block.data());
      if (!plan.complete()) throw std::runtime_error("a part of " + added.name + " is missing");
      for (int64_t at = 0; at < std::ssize(block); ++at) sums[(start + at) % width] += block[at];
    }
    std::vector<float> mean(width);
    std::ranges::transform(sums, mean.begin(), [&](double sum) { return static_cast<float>(sum / rows); });
    return mean;
  }

  const std::unique_ptr<Source> stored_;
  std::vector<Slice> slices_;
  // By the index of the slice, once it has been read.
  std::map<size_t, std::vector<float>> means_;
};

}  // namespace

std::unique_ptr<Source> GrowTables(std::unique_ptr<Source> stored, const v1::ModelSpec& stored_model,
                                   const v1::ModelSpec& model) {
  if (stored_model.vocab() == model.vocab()) return stored;
  auto grown = std::make_unique<GrownSource>(std::move(stored));
  const std::vector<ModelTensor> before = ModelTensors(stored_model);
  const std::vector<ModelTensor> after = ModelTensors(model);
  for (size_t index = 0; index < after.size(); ++index) {
    if (after[index].shape != before[index].shape) grown->Grow(after[index], before[index].shape.front());
  }
  return grown;
}

}  // namespace muster
