#include "worker/engine/train/batch.h"

#include <ATen/ATen.h>
#include <ATen/ceil_div.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <queue>
#include <ranges>
#include <utility>

#include "common/model/data_schedule.h"
#include "worker/engine/device/host_copy.h"
#include "worker/engine/model/context_share.h"

namespace muster {
namespace {

using RowNumbers = std::vector<int64_t>;

// Graham's rule: the longest row that is left goes to the lightest bin. The heaviest bins come first, so that ranks
// which wait for each other do so with like loads.
std::vector<RowNumbers> BalanceRows(RowNumbers rows, std::span<const int64_t> lengths, int64_t count) {
  std::ranges::stable_sort(rows, std::greater(), [&](int64_t row) { return lengths[row]; });
  using Load = std::pair<int64_t, int64_t>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (int64_t bin = 0; bin < count; ++bin) lightest.emplace(0, bin);
  std::vector<RowNumbers> bins(count);
  for (const int64_t row : rows) {
    const auto [tokens, bin] = lightest.top();
    lightest.pop();
    lightest.emplace(tokens + lengths[row], bin);
    bins[bin].push_back(row);
  }
  std::vector<RowNumbers> by_load(count);
  for (; !lightest.empty(); lightest.pop()) by_load[lightest.size() - 1] = std::move(bins[lightest.top().second]);
  return by_load;
}

// Lays rows end to end.
class Packer {
 public:
  // `first_id` numbers the row's first token within the run.
  void Add(const Row& row, int64_t first_id) {
    const int64_t start = std::ssize(tokens_);
    const int64_t length = std::ssize(row.tokens);
    packed_.row_starts.push_back(start);
    for (int64_t i = 0; i < length; ++i) {
      if (i == 0 || row.positions[i] == 0) packed_.document_starts.push_back(start + i);
      packed_.position_limit = std::max<int64_t>(packed_.position_limit, row.positions[i] + 1);
      ids_.push_back(first_id + i);
      target_.push_back(row.labels[i] < 0 ? -1 : std::ssize(labels_));
      if (row.labels[i] < 0) continue;
      targets_.push_back(start + i);
      labels_.push_back(row.labels[i]);
    }
    tokens_.insert(tokens_.end(), row.tokens.begin(), row.tokens.end());
    positions_.insert(positions_.end(), row.positions.begin(), row.positions.end());
    row_start_.insert(row_start_.end(), length, start);
    row_length_.insert(row_length_.end(), length, length);
  }

  // Filler brings the tokens to a multiple of `multiple`, and above none.
  TokenBatch Finish(int64_t multiple) && {
    packed_.real_tokens = std::ssize(tokens_);
    const int64_t filler = at::round_up(std::max<int64_t>(packed_.real_tokens, 1), multiple) - packed_.real_tokens;
    if (filler > 0) Add({std::vector(filler, 0), std::vector(filler, -1), std::vector(filler, 0)}, 0);
    packed_.row_starts.push_back(std::ssize(tokens_));
    packed_.document_starts.push_back(std::ssize(tokens_));
    packed_.document_starts_D = at::tensor(packed_.document_starts, at::kInt);
    std::vector<int64_t> ends;
    for (const int64_t end : packed_.document_starts | std::views::drop(1)) ends.resize(end, positions_[end - 1] + 1);
    packed_.document_end_T = at::tensor(ends);
    packed_.tokens_T = at::tensor(tokens_);
    packed_.positions_T = at::tensor(positions_);
    packed_.token_ids_T = at::tensor(ids_);
    packed_.row_start_T = at::tensor(row_start_);
    packed_.row_length_T = at::tensor(row_length_);
    packed_.target_T = at::tensor(target_);
    packed_.targets_N = at::tensor(targets_);
    packed_.labels_N = at::tensor(labels_);
    return std::move(packed_);
  }

 private:
  TokenBatch packed_;
  std::vector<int64_t> tokens_, positions_, ids_, row_start_, row_length_, target_, targets_, labels_;
};

// One context rank's tokens, as a row of their own.
TokenBatch ShareOfPiece(const std::shared_ptr<ContextShare>& share, int64_t multiple) {
  const TokenBatch& whole = share->whole();
  const auto own = [&](const at::Tensor& x_T) { return x_T.index_select(0, share->own_T()); };
  const auto values = [&](const at::Tensor& x_T) {
    const at::Tensor part = own(x_T).to(at::kInt);
    return std::vector(part.const_data_ptr<int32_t>(), part.const_data_ptr<int32_t>() + part.numel());
  };
  const at::Tensor labels_T = at::full_like(whole.tokens_T, -1).index_copy_(0, whole.targets_N, whole.labels_N);
  Packer packer;
  packer.Add({values(whole.tokens_T), values(labels_T), values(whole.positions_T)}, 0);
  TokenBatch piece = std::move(packer).Finish(multiple);
  piece.token_ids_T.narrow(0, 0, piece.real_tokens).copy_(own(whole.token_ids_T));
  piece.document_end_T.narrow(0, 0, piece.real_tokens).copy_(own(whole.document_end_T));
  piece.batch_tokens = whole.batch_tokens;
  piece.context = share;
  return piece;
}

// The numbers cross in one copy.
void MovePiece(TokenBatch& rows, c10::Device device) {
  if (device.is_cpu()) return;
  std::vector fields = {&rows.document_end_T, &rows.tokens_T, &rows.positions_T, &rows.token_ids_T, &rows.row_start_T,
                        &rows.row_length_T,   &rows.target_T, &rows.targets_N,   &rows.labels_N};
  if (rows.context) {
    MovePiece(rows.context->whole(), device);
    fields.insert(fields.end(), {&rows.context->own_T(), &rows.context->own_N()});
  }
  std::vector<at::Tensor> parts;
  std::vector<int64_t> sizes;
  for (const at::Tensor* field : fields) sizes.push_back(parts.emplace_back(*field).numel());
  parts = ToDevice(at::cat(parts), device).split_with_sizes(sizes);
  for (size_t i = 0; i < fields.size(); ++i) *fields[i] = parts[i];
  rows.document_starts_D = ToDevice(rows.document_starts_D, device);
  if (rows.reference_B2.defined()) rows.reference_B2 = ToDevice(rows.reference_B2, device);
}

// Of all that a data rank computes, in order. Those of an idle pass are empty.
std::vector<RowNumbers> PiecesOf(std::span<const int64_t> lengths, int64_t micro_batch, int64_t logical_micro_batches,
                                 const Layout& layout, int data_rank) {
  std::map<int, std::vector<RowNumbers>> shares;
  std::vector<RowNumbers> pieces;
  for (const auto [rank, index] : DataScheduleOf(layout, logical_micro_batches).MicroBatchesOf(data_rank)) {
    if (rank >= 0 && !shares.contains(rank)) shares[rank] = ShareRows(lengths, micro_batch, layout, rank);
    for (int piece = 0; piece < layout.micro_batch_pieces; ++piece) {
      pieces.push_back(rank < 0 ? RowNumbers() : shares[rank][index * layout.micro_batch_pieces + piece]);
    }
  }
  return pieces;
}

}  // namespace

std::vector<RowNumbers> ShareRows(std::span<const int64_t> lengths, int64_t micro_batch, const Layout& layout,
                                  int data_rank) {
  const int64_t count = std::ssize(lengths);
  const int64_t ranks = layout.logical_ranks();
  const int64_t pieces = at::ceil_div(count, ranks * micro_batch) * layout.micro_batch_pieces;
  RowNumbers all(count);
  std::iota(all.begin(), all.end(), 0);
  if (std::ranges::adjacent_find(lengths, std::not_equal_to()) != lengths.end()) {
    return BalanceRows(BalanceRows(all, lengths, ranks)[data_rank], lengths, pieces);
  }
  // Rows of one length are balanced as they come.
  std::vector<RowNumbers> shares(pieces);
  for (const int64_t row : all) {
    if (row / micro_batch % ranks != data_rank) continue;
    const int64_t own_row = row / (micro_batch * ranks) * micro_batch + row % micro_batch;
    shares[own_row * layout.micro_batch_pieces / micro_batch].push_back(row);
  }
  return shares;
}

Batch ReadBatch(const SampleSource& source, int64_t cursor, const BatchShape& shape, Mesh& mesh, int rotation,
                int64_t window) {
  Batch batch{.cursor = cursor,
              .rows = std::min(shape.global_batch, source.size.value_or(cursor + shape.global_batch) - cursor)};
  TORCH_CHECK(batch.rows > 0, "the data ends before row ", cursor);
  std::vector<int64_t> lengths;
  for (int64_t row = cursor; row < cursor + batch.rows; ++row) {
    const RowSize size = source.measure(row);
    batch.tokens += lengths.emplace_back(size.tokens);
    batch.targets += size.targets;
  }

  const Layout& layout = mesh.layout();
  batch.logical_micro_batches = at::ceil_div(batch.rows, layout.logical_ranks() * shape.micro_batch);
  const int data_rank = (mesh.dp() + rotation) % layout.data;
  for (const RowNumbers& share : PiecesOf(lengths, shape.micro_batch, batch.logical_micro_batches, layout, data_rank)) {
    Packer packer;
    std::vector<float> reference;
    for (const int64_t row : share) {
      packer.Add(source.read(cursor + row), (cursor + row) * std::max(shape.seq_len, shape.longest_row));
      if (source.reference) std::ranges::copy(source.reference(cursor + row), std::back_inserter(reference));
    }
    if (batch.micro_batches.empty() || std::ssize(batch.micro_batches.back()) == layout.micro_batch_pieces) {
      batch.micro_batches.emplace_back();
    }
    const int64_t multiple = layout.sequence ? layout.tensor : 1;
    TokenBatch& piece =
        batch.micro_batches.back().emplace_back(std::move(packer).Finish(layout.context > 1 ? 1 : multiple));
    piece.rows = share;
    piece.seq_len = shape.seq_len;
    piece.batch_tokens = batch.tokens;
    if (source.reference) piece.reference_B2 = at::tensor(reference).view({std::ssize(share), 2});
    if (layout.context > 1) {
      piece = ShareOfPiece(std::make_shared<ContextShare>(mesh.context(), std::move(piece), window), multiple);
    }
  }
  return batch;
}

void Batch::MoveTo(c10::Device device) {
  for (TokenBatch& piece : micro_batches | std::views::join) MovePiece(piece, device);
}

TokenBatch RowsOfTokens(std::span<const int32_t> tokens, int64_t first_position, c10::Device device) {
  Row row{{tokens.begin(), tokens.end()}, std::vector(tokens.size(), -1), std::vector(tokens.size(), 0)};
  std::iota(row.positions.begin(), row.positions.end(), static_cast<int32_t>(first_position));
  Packer packer;
  packer.Add(row, first_position);
  TokenBatch rows = std::move(packer).Finish(1);
  MovePiece(rows, device);
  return rows;
}

}  // namespace muster
