// PanGu's top query attention (Zeng et al., 2021), whose queries come from a learned row for each position.
#include <ATen/ATen.h>

#include "worker/engine/model/attention.h"

namespace muster {
namespace {

class TopQueryProjection : public QkvProjection {
 public:
  explicit TopQueryProjection(const Scope& scope)
      : table_(scope.Declare(Role::kPositionTable)),
        queries_(Linear::ColumnParallel(scope, {"q"})),
        keys_and_values_(Linear::ColumnParallel(scope, {"k", "v"})) {}

  Outputs forward(const at::Tensor& x_TH, const Pass& pass) const override {
    return {queries_.forward(TableRows(pass), pass), keys_and_values_.forward(x_TH, pass)};
  }

  at::Tensor backward(const Outputs& d, const Outputs& /*outputs*/, const at::Tensor& x_TH, const Pass& pass,
                      WeightGradients& gradients) const override {
    AddRowGradients(table_, pass.rows.positions_T, queries_.backward(d[0], TableRows(pass), gradients, pass),
                    gradients);
    return keys_and_values_.backward(d[1], x_TH, gradients, pass);
  }

 private:
  at::Tensor TableRows(const Pass& pass) const { return table_.value().index_select(0, pass.rows.positions_T); }

  Weight table_;
  Linear queries_;
  Linear keys_and_values_;
};

}  // namespace

std::unique_ptr<Branch> MakeTopQueryAttention(const Scope& scope, std::shared_ptr<Rotary> rotary) {
  return MakeAttention(scope, std::make_unique<TopQueryProjection>(scope), std::move(rotary));
}

}  // namespace muster
