#include "worker/engine/parallel/matrix_exchange.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <unordered_map>
#include <utility>

namespace muster {
namespace {

// The matrix, the box's start and size, and the flat range.
constexpr int64_t kDescriptionWidth = 7;

// Calls `use` with views of the same elements in `matrix` and in `flat`, which has those of `slices` end to end.
template <typename Use>
void ForEachBlockOf(const std::map<int, Slice>& slices, const at::Tensor& matrix, const at::Tensor& flat,
                    const Use& use) {
  int64_t done = 0;
  for (const auto& [rank, slice] : slices) {
    const int64_t width = slice.box_size[1], end = slice.flat_start + slice.flat_size;
    for (int64_t at = slice.flat_start; at < end;) {
      const int64_t columns = std::min(width - at % width, end - at), rows = columns == width ? (end - at) / width : 1;
      use(matrix.narrow(0, slice.box_start[0] + at / width, rows).narrow(1, slice.box_start[1] + at % width, columns),
          flat.narrow(0, done, rows * columns).view({rows, columns}));
      at += rows * columns;
      done += rows * columns;
    }
  }
}

}  // namespace

MatrixExchange::MatrixExchange(Group& stage, std::vector<Slice> matrices, const std::vector<Slice>& given,
                               const std::vector<Slice>& wanted)
    : stage_(&stage), matrices_(std::move(matrices)), given_(Describe(given)), wanted_(Describe(wanted)) {}

MatrixExchange::Parts MatrixExchange::Describe(const std::vector<Slice>& slices) const {
  std::unordered_map<std::string, int64_t> numbers;
  for (const Slice& matrix : matrices_) numbers.emplace(matrix.name, std::ssize(numbers));
  const int ranks = stage_->size();
  Parts parts{.theirs = std::vector<std::map<int, Slice>>(rounds())};
  // A size of 0 stands for no slice.
  const at::Tensor told = at::zeros({ranks, rounds(), kDescriptionWidth}, at::kLong);
  for (size_t index = 0; index < slices.size(); ++index) {
    const Slice& slice = slices[index];
    const int64_t number = numbers.at(slice.name);
    parts.own[number] = {index, slice.flat_size};
    const std::array description = {
        number,           slice.box_start[0], slice.box_start[1], slice.box_size[0], slice.box_size[1],
        slice.flat_start, slice.flat_size};
    std::ranges::copy(description, told[number % ranks][number / ranks].mutable_data_ptr<int64_t>());
  }
  if (matrices_.empty()) return parts;
  const at::Tensor heard = stage_->AllToAll(told).Wait();
  // Confirms that no abort spoiled them.
  stage_->Sum<int64_t>({0});
  const int64_t* entry = heard.const_data_ptr<int64_t>();
  for (int rank = 0; rank < ranks; ++rank) {
    for (int64_t round = 0; round < rounds(); ++round, entry += kDescriptionWidth) {
      if (entry[6] == 0) continue;
      const Slice& whole = matrices_.at(entry[0]);
      parts.theirs[round][rank] = {whole.name,           whole.shape, {entry[1], entry[2]},
                                   {entry[3], entry[4]}, entry[5],    entry[6]};
    }
  }
  return parts;
}

std::vector<int64_t> MatrixExchange::OwnSizes(const Parts& parts, int64_t round) const {
  std::vector<int64_t> sizes(stage_->size());
  for (int rank = 0; rank < stage_->size(); ++rank) {
    const auto found = parts.own.find(round * stage_->size() + rank);
    if (found != parts.own.end()) sizes[rank] = found->second.second;
  }
  return sizes;
}

std::vector<int64_t> MatrixExchange::TheirSizes(const Parts& parts, int64_t round) const {
  std::vector<int64_t> sizes(stage_->size());
  for (const auto& [rank, slice] : parts.theirs[round]) sizes[rank] = slice.flat_size;
  return sizes;
}

void MatrixExchange::ForEachOwn(const Parts& parts, int64_t round, const at::Tensor& flat,
                                const std::function<void(size_t, const at::Tensor&)>& use) const {
  int64_t done = 0;
  const auto end = parts.own.lower_bound((round + 1) * stage_->size());
  for (auto entry = parts.own.lower_bound(round * stage_->size()); entry != end; ++entry) {
    const auto [index, size] = entry->second;
    use(index, flat.narrow(0, std::exchange(done, done + size), size));
  }
}

at::Tensor MatrixExchange::Transform(const at::Tensor& received, int64_t round, const Work& work) const {
  at::Tensor results = received.new_empty({c10::sum_integers(TheirSizes(wanted_, round))});
  const int64_t number = round * stage_->size() + stage_->index();
  if (number >= std::ssize(matrices_)) return results;
  const at::Tensor matrix = received.new_empty(matrices_[number].shape);
  ForEachBlockOf(given_.theirs[round], matrix, received,
                 [](const at::Tensor& block, const at::Tensor& flat) { block.copy_(flat); });
  ForEachBlockOf(wanted_.theirs[round], work.transform(matrix), results,
                 [](const at::Tensor& block, const at::Tensor& flat) { flat.copy_(block); });
  return results;
}

// While one round's matrices are transformed, the next ones come and the last ones go.
void MatrixExchange::Run(const Work& work, const at::TensorOptions& options) const {
  const auto collect = [&](int64_t round) {
    if (round == rounds()) return Pending();
    const std::vector<int64_t> sizes = OwnSizes(given_, round);
    const at::Tensor flat = at::empty({c10::sum_integers(sizes)}, options);
    ForEachOwn(given_, round, flat, work.give);
    return stage_->AllToAll(flat, sizes, TheirSizes(given_, round));
  };
  Pending coming = collect(0), going;
  for (int64_t round = 0; round < rounds(); ++round) {
    const at::Tensor results = Transform(std::exchange(coming, collect(round + 1)).Wait(), round, work);
    Pending sent = stage_->AllToAll(results, TheirSizes(wanted_, round), OwnSizes(wanted_, round));
    std::exchange(going, std::move(sent).Then([&, round](const at::Tensor& flat) {
      ForEachOwn(wanted_, round, flat, work.take);
      return at::Tensor();
    })).Wait();
  }
  going.Wait();
}

}  // namespace muster
