// Each kernel against autograd on the formula, on odd sizes. On a GPU where there is one.

#include <ATen/ATen.h>
#include <gmock/gmock.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>

#include "worker/kernels/attention.h"
#include "worker/kernels/flat.h"
#include "worker/kernels/memory.h"
#include "worker/kernels/pointwise.h"
#include "worker/kernels/product.h"
#include "worker/kernels/random.h"
#include "worker/parallel/transport.h"

namespace muster {
namespace {

at::Device TestDevice() { return CountGpus() > 0 ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU); }

at::Tensor Random(at::IntArrayRef shape, at::ScalarType type = at::kFloat) {
  static uint64_t draws = 0;
  const at::Tensor values = at::empty(shape);
  FillNormal(RandomKey(++draws, "test"), 0, 1, {values.mutable_data_ptr<float>(), static_cast<size_t>(values.numel())});
  return values.to(TestDevice(), type);
}

at::Tensor Leaf(const at::Tensor& x) { return x.to(at::kDouble).set_requires_grad(true); }

// A few roundings of the type, against a reference in fp64.
testing::AssertionResult Close(const at::Tensor& value, const at::Tensor& expected, at::ScalarType type = at::kFloat) {
  const double tolerance = type == at::kFloat ? 2e-6 : type == at::kHalf ? 0x1p-10 : 0x1p-7;
  const auto error = ((value.to(at::kDouble) - expected).norm() / expected.norm()).item<double>();
  if (value.sizes() == expected.sizes() && error <= tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "relative error " << error << ", shapes " << value.sizes() << expected.sizes();
}

class KernelTest : public testing::TestWithParam<at::ScalarType> {
 protected:
  at::ScalarType type_ = GetParam();
};

INSTANTIATE_TEST_SUITE_P(Types, KernelTest, testing::Values(at::kFloat, at::kBFloat16, at::kHalf),
                         [](const auto& info) { return c10::toString(info.param); });

TEST_P(KernelTest, ProductsAccumulateInFp32) {
  const at::Tensor a = Random({37, 301}, type_);
  const at::Tensor b = Random({19, 301}, type_).t();
  const at::Tensor exact = at::mm(a.to(at::kDouble), b.to(at::kDouble));
  EXPECT_EQ(Product(a, b).scalar_type(), type_);
  EXPECT_TRUE(Close(Product(a, b), exact, type_));
  const at::Tensor sum = Random({37, 19});
  const at::Tensor expected = sum + exact;
  AddProduct(sum, a, b);
  EXPECT_TRUE(Close(sum, expected));
}

TEST_P(KernelTest, Norms) {
  for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
    const bool layer = kind == NormKind::kLayer;
    const at::Tensor x = Random({13, 45}, type_) + 1;
    const at::Tensor gain = Random({45}, type_);
    const at::Tensor shift = Random({45}, type_);
    const at::Tensor dy = Random({13, 45}, type_);
    const std::vector leaves = {Leaf(x), Leaf(gain), Leaf(shift)};
    const at::Tensor expected = layer ? at::layer_norm(leaves[0], {45}, leaves[1], leaves[2], 1e-3)
                                      : leaves[0] * (leaves[0].square().mean(1, true) + 1e-3).rsqrt() * leaves[1];
    EXPECT_TRUE(Close(Normalize(kind, x, gain, layer ? shift : at::Tensor(), 1e-3), expected, type_));
    const auto grads =
        torch::autograd::grad({expected}, leaves, {dy.to(at::kDouble)}, {}, false, /*allow_unused=*/true);
    const NormGradients found = NormalizeBackward(kind, dy, x, gain, 1e-3);
    EXPECT_TRUE(Close(found.input, grads[0], type_));
    EXPECT_TRUE(Close(found.gain, grads[1]));
    EXPECT_TRUE(layer ? Close(found.shift, grads[2]) : testing::AssertionResult(!found.shift.defined()));
  }
}

TEST_P(KernelTest, Activations) {
  const at::Tensor x = Random({7, 86}, type_) * 3;
  const at::Tensor leaf = Leaf(x);
  const at::Tensor cubic = std::sqrt(2 / M_PI) * (leaf + 0.044715 * leaf.pow(3));
  const std::map<ActivationKind, at::Tensor> formulas = {
      {ActivationKind::kSwiGlu, at::silu(leaf.slice(1, 0, 43)) * leaf.slice(1, 43)},
      {ActivationKind::kGelu, leaf / 2 * (1 + cubic.tanh())},
      {ActivationKind::kFastGelu, leaf * (1.702 * leaf).sigmoid()}};
  for (const auto& [kind, expected] : formulas) {
    const at::Tensor dy = Random(expected.sizes(), type_);
    EXPECT_TRUE(Close(Activate(kind, x), expected, type_));
    EXPECT_TRUE(Close(ActivateBackward(kind, dy, x), torch::autograd::grad({expected}, {leaf}, {dy.to(at::kDouble)})[0],
                      type_));
  }
}

TEST_P(KernelTest, RotationPairsTheTwoHalvesOfAHead) {
  const at::Tensor x = Random({9, 5, 22}, type_).slice(1, 1, 4);
  const at::Tensor angle = Random({9, 11});
  const auto halves = x.to(at::kDouble).chunk(2, 2);
  const at::Tensor turned = at::complex(halves[0], halves[1]) *
                            at::complex(angle.cos().to(at::kDouble), angle.sin().to(at::kDouble)).unsqueeze(1);
  EXPECT_TRUE(Close(Rotate(x, angle.cos(), angle.sin()), at::cat({at::real(turned), at::imag(turned)}, 2), type_));
}

TEST_P(KernelTest, AttentionStaysInsideEachDocument) {
  for (const std::vector<int64_t>& starts : {std::vector<int64_t>{0, 11, 22}, {0, 4, 5, 11, 19, 22}}) {
    for (const bool unfused : {false, true}) {
      const std::vector in = {Random({22, 6, 8}, type_), Random({22, 2, 8}, type_), Random({22, 2, 8}, type_)};
      const std::vector leaves = {Leaf(in[0]), Leaf(in[1]), Leaf(in[2])};
      const at::Tensor mask = at::full({22, 22}, -INFINITY, leaves[0].options());
      for (size_t i = 1; i < starts.size(); ++i) {
        mask.slice(0, starts[i - 1], starts[i]).slice(1, starts[i - 1], starts[i]).triu_(1);
      }
      const at::Tensor scores =
          at::einsum("tad,sad->ats", {leaves[0], leaves[1].repeat_interleave(3, 1)}) / std::sqrt(8);
      const at::Tensor expected =
          at::einsum("ats,sad->tad", {(scores + mask).softmax(2), leaves[2].repeat_interleave(3, 1)});
      const at::Tensor dy = Random({22, 6, 8}, type_);

      const Attended found = Attend(in[0], in[1], in[2],
                                    {.seq_len = 11, .document_starts = starts, .softmax_in_input_type = unfused}, true);
      EXPECT_TRUE(Close(found.out_TAD, expected, type_));
      const auto grads = found.backward(dy);
      const auto expected_grads = torch::autograd::grad({expected}, leaves, {dy.to(at::kDouble)});
      for (int i = 0; i < 3; ++i) EXPECT_TRUE(Close(grads[i], expected_grads[i], type_)) << i;
    }
  }
}

TEST(CrossEntropyTest, SharesOfTheVocabularyGiveTheWholeLossAndGradient) {
  const at::Tensor logits = Random({6, 77}) * 4;
  const at::Tensor labels = at::tensor({0, 76, 40, 41, -1, 3}, at::kLong).to(TestDevice());
  const at::Tensor leaf = Leaf(logits);
  const at::Tensor expected = at::cross_entropy_loss(leaf, labels, {}, at::Reduction::None, -1);
  const std::vector shares = {logits.slice(1, 0, 41).clone(), logits.slice(1, 41).clone()};
  const auto parts = at::stack({SummarizeLogits(shares[0], labels), SummarizeLogits(shares[1], labels - 41)}).unbind(2);
  const at::Tensor log_sum = parts[0].logsumexp(0);
  const at::Tensor weight = (labels >= 0).to(at::kFloat);
  EXPECT_TRUE(Close((log_sum - parts[1].sum(0)) * weight, expected));
  LogitsToGradient(shares[0], labels, log_sum, weight);
  LogitsToGradient(shares[1], labels - 41, log_sum, weight);
  EXPECT_TRUE(Close(at::cat(shares, 1), torch::autograd::grad({expected.sum()}, {leaf})[0]));
}

TEST(RandomTest, AnyRangeOfAStreamHasTheSameNormalValues) {
  const at::Tensor whole = at::empty({100001});
  FillNormal(7, 0, 0.5, {whole.mutable_data_ptr<float>(), 100001});
  const at::Tensor part = at::empty({78});
  FillNormal(7, 333, 0.5, {part.mutable_data_ptr<float>(), 78});
  EXPECT_TRUE(part.equal(whole.slice(0, 333, 411)));
  EXPECT_NEAR(whole.mean().item<double>(), 0, 0.01);
  EXPECT_NEAR(whole.std().item<double>(), 0.5, 0.01);
  EXPECT_NEAR((whole.abs() > 1).to(at::kFloat).mean().item<double>(), 0.0455, 0.003);
}

TEST(RandomTest, DropoutDependsOnTheRowsIdAloneAndIsTheSameOnEveryDevice) {
  const DropoutSite site{.rate = 0.3, .key = RandomKey(5, "site")};
  const at::Tensor ids = at::arange(int64_t{1} << 40, (int64_t{1} << 40) + 301, at::kLong);
  const at::Tensor mask = DropoutMask(site, ids, 333);
  EXPECT_TRUE(mask.equal(PlainDropoutMask(site, ids.to(TestDevice()), 333).cpu()));
  EXPECT_TRUE(mask.slice(0, 100, 107).equal(DropoutMask(site, ids.slice(0, 100, 107), 333)));
  EXPECT_FALSE(mask[0].equal(mask[1]));
  EXPECT_FALSE(mask.equal(DropoutMask({.rate = 0.3, .key = RandomKey(5, "other")}, ids, 333)));
  EXPECT_NEAR(mask.to(at::kFloat).mean().item<double>(), 0.7, 0.01);
  const at::Tensor x = Random({301, 333});
  EXPECT_TRUE(Close(Dropout(site, x, ids.to(TestDevice())), x.to(at::kDouble) * mask.to(TestDevice()) / 0.7));
}

TEST(MemoryTest, ScratchIsUsedAgainOnlyOnceNothingViewsIt) {
  at::Tensor first = AllocateScratch(1 << 20, at::kFloat);
  const void* address = first.data_ptr();
  at::Tensor view = std::exchange(first, {}).narrow(0, 5, 5);
  const at::Tensor second = AllocateScratch(1 << 20, at::kFloat);
  EXPECT_NE(second.data_ptr(), address);
  view.reset();
  EXPECT_EQ(AllocateScratch(1 << 21, at::kBFloat16).data_ptr(), address);
}

TEST(FlatTest, SumsAreExactEnoughAndNeverOverflow) {
  const at::Tensor x = Random({70001}) * 1e30;
  EXPECT_TRUE(Close(SumOfSquares(x), x.to(at::kDouble).square().sum()));
  EXPECT_TRUE(SumOfBits(x).equal(x.view(at::kInt).sum(at::kLong)));
}

TEST(FlatTest, FusedAdamMatchesThePlainOneAndItsDirection) {
  const AdamTerms terms{.grad_factor = 0.37,
                        .beta1 = 0.9,
                        .beta2 = 0.95,
                        .correction1 = 0.19,
                        .correction2 = 0.0975,
                        .eps = 1e-3,
                        .decay = 0.1};
  const AdamState fused{Random({70001}), Random({70001}), Random({70001}), Random({70001}).abs()};
  const AdamState plain{fused.weight.to(at::kDouble), fused.grad.to(at::kDouble), fused.m.to(at::kDouble),
                        fused.v.to(at::kDouble)};
  const at::Tensor moved = fused.weight - 0.5 * AdamDirection(fused, terms);
  AdamUpdate(fused, terms, 0.5);
  PlainAdamUpdate(plain, terms, 0.5);
  EXPECT_TRUE(Close(fused.weight, plain.weight));
  EXPECT_TRUE(Close(fused.m, plain.m));
  EXPECT_TRUE(Close(fused.v, plain.v));
  EXPECT_TRUE(Close(moved, plain.weight));
}

TEST(FlatTest, WithoutCorrectionTheFirstStepHasMindSporesSize) {
  for (const auto& [beta2, expected] : {std::pair{0.98, 0.7071}, {0.95, 0.4472}}) {
    const AdamState state{at::zeros({3}), at::tensor({3.0F, -0.01F, 50.0F}), at::zeros({3}), at::zeros({3})};
    AdamUpdate(state, {.beta1 = 0.9, .beta2 = beta2, .eps = 1e-8}, 1);
    EXPECT_TRUE(at::allclose(state.weight, -expected * state.grad.sign(), 1e-4));
  }
}

}  // namespace
}  // namespace muster
