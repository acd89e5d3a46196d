#include "worker/engine/weights/tensor_reader.h"

#include <stdexcept>

namespace muster {

TensorReader::TensorReader(Source& source) : source_(source) {
  for (size_t index = 0; index < source.slices().size(); ++index) {
    Holdings& holdings = by_name_[source.slices()[index].name];
    holdings.slices.push_back(source.slices()[index]);
    holdings.indices.push_back(index);
  }
}

const Shape* TensorReader::ShapeOf(const std::string& name) const {
  return by_name_.contains(name) ? &HoldingsOf(name).slices.front().shape : nullptr;
}

const TensorReader::Holdings& TensorReader::HoldingsOf(const std::string& name) const {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) throw std::runtime_error(name + " is missing");
  return found->second;
}

void TensorReader::Read(const Slice& need, float* out) {
  const Holdings& holdings = HoldingsOf(need.name);
  FillPlan plan({need});
  for (Piece& piece : plan.Take(holdings.slices)) {
    piece.held = holdings.indices[piece.held];
    CopyPiece(piece, source_, out);
  }
  if (!plan.complete()) throw std::runtime_error("a part of " + need.name + " is missing");
}

std::vector<float> TensorReader::ReadWhole(const std::string& name) {
  const Slice whole = WholeTensor(name, HoldingsOf(name).slices.front().shape);
  std::vector<float> values(whole.flat_size);
  Read(whole, values.data());
  return values;
}

}  // namespace muster
