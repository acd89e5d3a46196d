#include "worker/engine/weights/tuned_weights.h"

#include <algorithm>
#include <string>
#include <utility>

#include "common/model/tuning.h"
#include "worker/engine/weights/tensor_reader.h"

namespace muster {
namespace {

constexpr int64_t kHashedBlockElements = int64_t{1} << 20;

class TunedSource final : public Source {
 public:
  TunedSource(std::unique_ptr<Source> trained, std::unique_ptr<Source> base, std::vector<Slice> whole,
              int64_t first_new_token, double scale, Adapters adapters)
      : trained_source_(std::move(trained)),
        base_source_(std::move(base)),
        trained_(*trained_source_),
        base_(*base_source_),
        slices_(std::move(whole)),
        first_new_token_(first_new_token),
        scale_(static_cast<float>(scale)),
        merges_(adapters == Adapters::kMerged) {
    for (size_t i = 0, count = merges_ ? 0 : slices_.size(); i < count; ++i) {
      for (const std::string_view part : {kAdapterIn, kAdapterOut, kNewRows}) {
        const std::string name = AdapterName(slices_[i], part);
        const Shape* shape = trained_.ShapeOf(name);
        if (shape == nullptr) continue;
        // The vocabulary may have grown since.
        const int64_t rows = part == kNewRows ? slices_[i].shape[0] - first_new_token_ : (*shape)[0];
        slices_.push_back(WholeTensor(name, {rows, (*shape)[1]}));
      }
    }
  }

  const std::vector<Slice>& slices() const override { return slices_; }

  void Read(size_t index, int64_t start, std::span<float> out) override {
    const Slice& whole = slices_.at(index);
    if (whole.name.ends_with(kNewRows)) {
      std::ranges::fill(out, 0);
      return AddRows(whole.name, start, out);
    }
    const Slice need = SubSlice(whole, start, std::ssize(out));
    if (trained_.ShapeOf(whole.name) != nullptr) return trained_.Read(need, out.data());
    base_.Read(need, out.data());
    if (!merges_) return;
    if (const std::string rows = AdapterName(whole, kNewRows); trained_.ShapeOf(rows) != nullptr) {
      AddRows(rows, start - first_new_token_ * whole.shape[1], out);
    }
    if (trained_.ShapeOf(AdapterName(whole, kAdapterIn)) != nullptr) AddProduct(whole, start, out);
  }

 private:
  // Empty for a bias, which shares its matrix's stem.
  static std::string AdapterName(const Slice& tensor, std::string_view part) {
    return tensor.name.ends_with(".weight") ? StemOf(tensor.name) + std::string(part) : "";
  }

  // `out` starts at that element of the rows, and may reach beyond them on either side.
  void AddRows(const std::string& name, int64_t start, std::span<float> out) {
    if (start + std::ssize(out) <= 0) return;
    const std::vector<float> rows = trained_.ReadWhole(name);
    for (int64_t at = std::max<int64_t>(start, 0); at < std::min(start + std::ssize(out), std::ssize(rows)); ++at) {
      out[at - start] += rows[at];
    }
  }

  void AddProduct(const Slice& matrix, int64_t start, std::span<float> out) {
    if (held_ != matrix.name) {
      a_ = trained_.ReadWhole(AdapterName(matrix, kAdapterIn));
      b_ = trained_.ReadWhole(AdapterName(matrix, kAdapterOut));
      held_ = matrix.name;
    }
    const int64_t width = matrix.shape[1];
    const int64_t rank = std::ssize(a_) / width;
    std::vector<float> sums(width);
    for (int64_t done = 0; done < std::ssize(out);) {
      const int64_t row = (start + done) / width;
      const int64_t first = (start + done) % width;
      const int64_t count = std::min(width - first, std::ssize(out) - done);
      std::ranges::fill(sums, 0);
      for (int64_t inner = 0; inner < rank; ++inner) {
        const float factor = b_.at(row * rank + inner);
        const float* a = &a_[inner * width + first];
        for (int64_t column = 0; column < count; ++column) sums[column] += factor * a[column];
      }
      for (int64_t column = 0; column < count; ++column) out[done + column] += scale_ * sums[column];
      done += count;
    }
  }

  const std::unique_ptr<Source> trained_source_;
  const std::unique_ptr<Source> base_source_;
  TensorReader trained_;
  TensorReader base_;
  std::vector<Slice> slices_;
  int64_t first_new_token_;
  float scale_;
  bool merges_;
  // The adapter of the matrix that was read last.
  std::string held_;
  std::vector<float> a_;
  std::vector<float> b_;
};

}  // namespace

std::unique_ptr<Source> LayOverBase(std::unique_ptr<Source> trained, std::unique_ptr<Source> base,
                                    std::vector<Slice> whole, int64_t first_new_token, double scale,
                                    Adapters adapters) {
  return std::make_unique<TunedSource>(std::move(trained), std::move(base), std::move(whole), first_new_token, scale,
                                       adapters);
}

uint64_t ChecksumOfBase(Source& trained, Source& base, const std::vector<Slice>& whole) {
  const TensorReader trained_tensors(trained);
  TensorReader base_tensors(base);
  std::vector<float> block(kHashedBlockElements);
  uint64_t sum = 0;
  for (const Slice& tensor : whole) {
    if (trained_tensors.ShapeOf(tensor.name) != nullptr) continue;
    for (int64_t start = 0; start < tensor.flat_size; start += kHashedBlockElements) {
      const Slice part = SubSlice(tensor, start, std::min(kHashedBlockElements, tensor.flat_size - start));
      base_tensors.Read(part, block.data());
      sum += DigestOf(part, block.data());
    }
  }
  return sum;
}

}  // namespace muster
