// The plain kernels and the device's own, each against autograd on the formula in fp64.

#include <torch/csrc/autograd/autograd.h>

#include <cmath>

#include "tests/worker/engine/kernels/samples.h"
#include "worker/engine/kernels/random.h"

namespace muster {
namespace {

at::Tensor Leaf(const at::Tensor& x) { return x.to(at::kDouble).set_requires_grad(true); }

class FormulaTest : public testing::TestWithParam<std::tuple<bool, at::ScalarType>> {
 protected:
  const Kernels plain_;
  const Kernels& kernels_ = std::get<0>(GetParam()) ? KernelsFor(TestDevice()) : plain_;
  at::ScalarType type_ = std::get<1>(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Kernels, FormulaTest, testing::Combine(testing::Bool(), kEveryType), [](const auto& info) {
  return std::string(std::get<0>(info.param) ? "Fused" : "Plain") + c10::toString(std::get<1>(info.param));
});

TEST_P(FormulaTest, ProductsAccumulateInFp32) {
  const at::Tensor a = Random({37, 301}, type_);
  const at::Tensor b = Random({19, 301}, type_).t();
  const at::Tensor exact = at::mm(a.to(at::kDouble), b.to(at::kDouble));
  const at::Tensor product = at::full({37, 19}, NAN, a.options());
  kernels_.Gemm(a, b, product, Write::kReplace);
  EXPECT_TRUE(Close(product, exact, type_));
  const at::Tensor sum = Random({37, 19});
  const at::Tensor expected = sum + exact;
  kernels_.Gemm(a, b, sum, Write::kAdd);
  EXPECT_TRUE(Close(sum, expected));
}

TEST_P(FormulaTest, Norms) {
  for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
    const bool layer = kind == NormKind::kLayer;
    const at::Tensor x = Random({13, 45}, type_) + 1;
    const at::Tensor gain = Random({45}, type_);
    const at::Tensor shift = Random({45}, type_);
    const at::Tensor dy = Random({13, 45}, type_);
    const std::vector leaves = {Leaf(x), Leaf(gain), Leaf(shift)};
    const at::Tensor expected = layer ? at::layer_norm(leaves[0], {45}, leaves[1], leaves[2], 1e-3)
                                      : leaves[0] * (leaves[0].square().mean(1, true) + 1e-3).rsqrt() * leaves[1];
    EXPECT_TRUE(Close(kernels_.Normalize(kind, x, gain, layer ? shift : at::Tensor(), 1e-3), expected, type_));
    const auto grads =
        torch::autograd::grad({expected}, leaves, {dy.to(at::kDouble)}, {}, false, /*allow_unused=*/true);
    const NormGradients found = kernels_.NormalizeBackward(kind, dy, x, gain, 1e-3, {});
    EXPECT_TRUE(Close(dy, grads[0], type_));
    EXPECT_TRUE(Close(found.gain, grads[1]));
    EXPECT_TRUE(layer ? Close(found.shift, grads[2]) : testing::AssertionResult(!found.shift.defined()));
  }
}

TEST_P(FormulaTest, Activations) {
  const at::Tensor x = Random({7, 86}, type_) * 3;
  const at::Tensor leaf = Leaf(x);
  const at::Tensor cubic = std::sqrt(2 / M_PI) * (leaf + 0.044715 * leaf.pow(3));
  const std::map<ActivationKind, at::Tensor> formulas = {
      {ActivationKind::kSwiGlu, at::silu(leaf.slice(1, 0, 43)) * leaf.slice(1, 43)},
      {ActivationKind::kGeGlu, at::gelu(leaf.slice(1, 0, 43), "tanh") * leaf.slice(1, 43)},
      {ActivationKind::kGelu, leaf / 2 * (1 + cubic.tanh())},
      {ActivationKind::kFastGelu, leaf * (1.702 * leaf).sigmoid()}};
  for (const auto& [kind, expected] : formulas) {
    const at::Tensor dy = Random(expected.sizes(), type_);
    EXPECT_TRUE(Close(kernels_.Activate(kind, x), expected, type_));
    EXPECT_TRUE(Close(kernels_.ActivateBackward(kind, dy, x),
                      torch::autograd::grad({expected}, {leaf}, {dy.to(at::kDouble)})[0], type_));
  }
}

TEST_P(FormulaTest, RotationPairsTheTwoHalvesOfAHead) {
  const at::Tensor x = Random({9, 5, 22}, type_).slice(1, 1, 4);
  const at::Tensor angle = Random({9, 11});
  const auto halves = x.to(at::kDouble).chunk(2, 2);
  const at::Tensor turned = at::complex(halves[0], halves[1]) *
                            at::complex(angle.cos().to(at::kDouble), angle.sin().to(at::kDouble)).unsqueeze(1);
  const at::Tensor before = x.clone();
  const Angles angles{angle.cos().flip(0), angle.sin().flip(0), at::arange(8, -1, -1, at::kLong).to(TestDevice())};
  kernels_.ApplyRope(x, angles, Turn::kForward);
  EXPECT_TRUE(Close(x, at::cat({at::real(turned), at::imag(turned)}, 2), type_));
  kernels_.ApplyRope(x, angles, Turn::kBack);
  EXPECT_TRUE(Close(x, before, type_));
}

TEST_P(FormulaTest, AttentionStaysInsideEachDocument) {
  for (const std::vector<int64_t>& starts : {std::vector<int64_t>{0, 11, 22}, {0, 4, 5, 11, 19, 22}}) {
    for (const bool unfused : {false, true}) {
      const Qkv in = {Random({22, 6, 8}, type_), Random({22, 2, 8}, type_), Random({22, 2, 8}, type_)};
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

      AttentionOptions options = PackedDocuments(11, starts, TestDevice());
      options.softmax_in_input_type = unfused;
      const Attended found = kernels_.Attend(in, options, true);
      EXPECT_TRUE(Close(found.out_TAD, expected, type_));
      const Qkv grads = {at::empty_like(in[0]), at::empty_like(in[1]), at::empty_like(in[2])};
      found.backward(dy, grads);
      const auto expected_grads = torch::autograd::grad({expected}, leaves, {dy.to(at::kDouble)});
      for (int i = 0; i < 3; ++i) EXPECT_TRUE(Close(grads[i], expected_grads[i], type_)) << i;
    }
  }
}

TEST_P(FormulaTest, AttentionKeepsToItsWindowWithAnyScaleAndWidthOfValues) {
  struct Case {
    std::vector<int64_t> starts;
    int64_t window, value_dim;
    bool unfused = false;
  };
  // The longest takes more than one mask, and several blocks of queries that start inside it.
  for (const auto& [starts, window, value_dim, unfused] :
       {Case{{0, 11, 22}, 1, 8}, {{0, 4, 5, 22}, 4, 16}, {{0, 4, 5, 22}, 4, 3, true}, {{0, 530}, 70, 5}}) {
    const int64_t tokens = starts.back();
    const Qkv in = {Random({tokens, 2, 8}, type_), Random({tokens, 1, 8}, type_),
                    Random({tokens, 1, value_dim}, type_)};
    const std::vector leaves = {Leaf(in[0]), Leaf(in[1]), Leaf(in[2])};
    const at::Tensor allowed = at::zeros({tokens, tokens}, leaves[0].options());
    for (size_t i = 1; i < starts.size(); ++i) {
      allowed.slice(0, starts[i - 1], starts[i]).slice(1, starts[i - 1], starts[i]).fill_(1);
    }
    const at::Tensor scores = at::einsum("tad,sd->ats", {leaves[0], leaves[1].squeeze(1)}) * 0.25;
    const at::Tensor weights = (scores + allowed.tril().triu(1 - window).log()).softmax(2);
    // With one key to meet, queries and keys have no gradient but rounding.
    const int first_checked = window == 1 ? 2 : 0;
    const at::Tensor expected = at::einsum("ats,sd->tad", {weights, leaves[2].squeeze(1)});
    const at::Tensor dy = Random(expected.sizes(), type_);

    AttentionOptions options = PackedDocuments(tokens, starts, TestDevice());
    options.softmax_in_input_type = unfused;
    options.scores = {.window = window, .scale = 0.25};
    const Attended found = kernels_.Attend(in, options, true);
    EXPECT_TRUE(Close(found.out_TAD, expected, type_)) << window;
    const Qkv grads = {at::empty_like(in[0]), at::empty_like(in[1]), at::empty_like(in[2])};
    found.backward(dy, grads);
    const auto expected_grads = torch::autograd::grad({expected}, leaves, {dy.to(at::kDouble)});
    for (int i = first_checked; i < 3; ++i)
      EXPECT_TRUE(Close(grads[i], expected_grads[i], type_)) << window << " " << i;
  }
}

TEST_P(FormulaTest, SharesOfTheVocabularyGiveTheWholeLossAndGradient) {
  const at::Tensor logits = Random({6, 77}, type_) * 4;
  const at::Tensor labels = at::tensor({0, 76, 40, 41, -1, 3}, at::kLong).to(TestDevice());
  const at::Tensor leaf = Leaf(logits);
  const at::Tensor expected = at::cross_entropy_loss(leaf, labels, {}, at::Reduction::None, -1);
  const std::vector shares = {logits.slice(1, 0, 41).clone(), logits.slice(1, 41).clone()};
  const auto parts =
      at::stack({kernels_.SummarizeLogits(shares[0], labels), kernels_.SummarizeLogits(shares[1], labels - 41)})
          .unbind(2);
  const at::Tensor log_sum = parts[0].logsumexp(0);
  const at::Tensor weight = (labels >= 0).to(at::kFloat);
  EXPECT_TRUE(Close((log_sum - parts[1].sum(0)) * weight, expected));
  kernels_.LogitsToGradient(shares[0], labels, log_sum, weight, 0);
  kernels_.LogitsToGradient(shares[1], labels - 41, log_sum, weight, 0);
  EXPECT_TRUE(Close(at::cat(shares, 1), torch::autograd::grad({expected.sum()}, {leaf})[0], type_));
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

TEST_P(FormulaTest, DropoutKeepsWhatTheRowsIdAndTheColumnSay) {
  const DropoutSite site{.rate = 0.3, .key = RandomKey(5, "site")};
  const at::Tensor ids = at::arange(int64_t{1} << 40, (int64_t{1} << 40) + 301, at::kLong);
  const at::Tensor mask = at::empty({301, 333}, at::kBool);
  for (int64_t row = 0; row < 301; ++row) {
    const uint64_t key = RandomBits(site.key, ids[row].item<int64_t>());
    for (int64_t column = 0; column < 333; ++column) {
      mask.mutable_data_ptr<bool>()[row * 333 + column] =
          RandomBits(key, column) >> (64 - kUniformBits) >= site.threshold();
    }
  }
  EXPECT_NEAR(mask.to(at::kFloat).mean().item<double>(), 0.7, 0.01);
  const at::Tensor x = Random({301, 333}, type_).abs() + 1;
  const at::Tensor dropped = kernels_.Dropout(site, x, ids.to(TestDevice()), {}, {});
  EXPECT_TRUE(mask.equal(dropped.cpu() != 0));
  const at::Tensor bias = Random({333}, type_);
  const at::Tensor residual = Random({301, 333}, type_);
  EXPECT_TRUE(Close(kernels_.Dropout(site, x, ids.to(TestDevice()), bias, residual),
                    (x.to(at::kDouble) + bias) * mask.to(TestDevice()) / 0.7 + residual, type_));
}

TEST_P(FormulaTest, CombiningRows) {
  const at::Tensor x = Random({5, 21}, type_);
  const at::Tensor rows = at::tensor({3, 0, -1, -1, 4, -1, 2, 1}, at::kLong).view({4, 2}).to(TestDevice());
  const at::Tensor weights = Random({4, 2});
  const at::Tensor start = Random({4, 21});
  const std::vector leaves = {Leaf(x), Leaf(weights)};
  const at::Tensor expected = start + (leaves[0].index({rows}) * (leaves[1] * (rows >= 0)).unsqueeze(2)).sum(1);
  EXPECT_TRUE(Close(kernels_.CombineRows(x, rows, weights, start), expected, type_));
  const at::Tensor dy = Random({4, 21}, type_);
  const auto grads = torch::autograd::grad({expected}, leaves, {dy.to(at::kDouble)});
  const auto [dx, d_weights] = kernels_.CombineRowsBackward(dy, x, rows, weights);
  EXPECT_TRUE(Close(dx, grads[0], type_));
  EXPECT_TRUE(Close(d_weights, grads[1]));
}

TEST_P(FormulaTest, SumsAreExactEnoughAndNeverOverflow) {
  const at::Tensor x = Random({70001}) * 1e30;
  EXPECT_TRUE(Close(kernels_.SumsOfSquares(x, std::array{Range{0, x.numel()}})[0], x.to(at::kDouble).square().sum()));
  EXPECT_TRUE(kernels_.SumOfBits(x).equal(x.view(at::kInt).sum(at::kLong)));
}

TEST_P(FormulaTest, AdamMovesAlongItsDirection) {
  const AdamTerms terms{
      .grad_factor = 0.37, .beta1 = 0.9, .beta2 = 0.95, .correction1 = 0.19, .correction2 = 0.0975, .eps = 1e-3};
  const std::array runs = {AdamRun{.range = {0, 70001}, .decay = 0.1, .rate = 0.5}};
  const AdamState fused{Random({70001}), Random({70001}), Random({70001}), Random({70001}).abs()};
  const AdamState plain{fused.weight.to(at::kDouble), fused.grad.to(at::kDouble), fused.m.to(at::kDouble),
                        fused.v.to(at::kDouble)};
  const at::Tensor moved =
      fused.weight - 0.5 * kernels_.AdamDirection(fused, terms, 0.1, at::scalar_tensor(0.37, at::kDouble));
  kernels_.AdamUpdate(fused, terms, runs, {});
  plain_.AdamUpdate(plain, terms, runs, {});
  EXPECT_TRUE(Close(fused.weight, plain.weight));
  EXPECT_TRUE(Close(fused.m, plain.m));
  EXPECT_TRUE(Close(fused.v, plain.v));
  EXPECT_TRUE(Close(moved, plain.weight));
}

TEST_P(FormulaTest, WithoutCorrectionTheFirstStepHasMindSporesSize) {
  const auto zeros = [] { return at::zeros({3}, TestDevice()); };
  for (const auto& [beta2, expected] : {std::pair{0.98, 0.7071}, {0.95, 0.4472}}) {
    const AdamState state{zeros(), at::tensor({3.0F, -0.01F, 50.0F}).to(TestDevice()), zeros(), zeros()};
    kernels_.AdamUpdate(state, {.beta1 = 0.9, .beta2 = beta2, .eps = 1e-8},
                        std::array{AdamRun{.range = {0, 3}, .rate = 1}}, {});
    EXPECT_TRUE(at::allclose(state.weight, -expected * state.grad.sign(), 1e-4));
  }
}

}  // namespace
}  // namespace muster
