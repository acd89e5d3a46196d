// Each of the device's own kernels against the plain one: on sizes around every width of vector and block, on rows that
// lie apart, on several threads, and on values that are not finite.

#include <ATen/Parallel.h>

#include <cmath>
#include <set>
#include <thread>

#include "tests/worker/kernels/samples.h"
#include "tests/worker/kernels/thread_teams.h"

namespace muster {
namespace {

using Results = std::vector<at::Tensor>;
constexpr std::array<int64_t, 8> kWidths = {3, 7, 15, 16, 17, 33, 129, 1031};

class FusedTest : public testing::TestWithParam<std::tuple<bool, at::ScalarType>> {
 protected:
  void SetUp() override {
    at::set_num_threads(3);
    if (std::get<0>(GetParam()) && TestDevice().is_cuda()) GTEST_SKIP() << "the programs run on the GPU itself";
  }

  // The middle columns of a wider tensor whose others are NaN, so that a kernel which strays is noticed.
  static at::Tensor Fenced(const at::Tensor& x) {
    return at::constant_pad_nd(x.flatten(1), {1, 2}, NAN).slice(1, 1, -2).unflatten(1, x.sizes().slice(1));
  }
  at::Tensor Sample(at::IntArrayRef shape) const { return Random(shape, type_); }
  static at::Tensor Indexes(int64_t count, int64_t factor, int64_t limit) {
    return (at::arange(count, at::kLong) * factor % limit).to(TestDevice());
  }

  // `run` leaves its inputs as they are. A result in fp32 is held to fp32's rounding.
  void Compare(const std::function<Results(const Kernels&)>& run) const {
    const Results expected = run(Kernels());
    const Results found = run(fused_);
    const Results again = run(fused_);
    for (size_t i = 0; i < expected.size(); ++i) {
      ASSERT_EQ(found[i].defined(), expected[i].defined()) << "result " << i;
      if (!found[i].defined()) continue;
      EXPECT_EQ(found[i].scalar_type(), expected[i].scalar_type()) << "result " << i;
      EXPECT_TRUE(Close(found[i], expected[i], found[i].scalar_type())) << "result " << i;
      EXPECT_TRUE(found[i].equal(again[i])) << "result " << i << " does not repeat";
    }
  }

  const TeamKernels<ThreadTeam> gpu_programs_;
  const Kernels& fused_ = std::get<0>(GetParam()) ? gpu_programs_ : KernelsFor(TestDevice());
  at::ScalarType type_ = std::get<1>(GetParam());
};

INSTANTIATE_TEST_SUITE_P(Kernels, FusedTest, testing::Combine(testing::Bool(), kEveryType), [](const auto& info) {
  return std::string(std::get<0>(info.param) ? "GpuProgramsOnThreads" : "Device") +
         c10::toString(std::get<1>(info.param));
});

// Otherwise no test here would ever split its work.
TEST(KernelThreadsTest, ALoopIsSharedAmongThem) {
  at::set_num_threads(3);
  std::array<std::thread::id, 3> ids;
  at::parallel_for(0, ids.size(), 1, [&](int64_t from, int64_t) { ids.at(from) = std::this_thread::get_id(); });
  EXPECT_EQ(std::set(ids.begin(), ids.end()).size(), ids.size());
}

TEST_P(FusedTest, Products) {
  std::vector<std::array<int, 3>> sizes = {{1, 37, 19}, {37, 1, 19}, {37, 19, 1}, {67, 131, 259}, {5, 0, 3}, {0, 5, 3}};
  // Several blocks along each side, and every height and width of a last tile.
  sizes.insert(sizes.end(), {{2411, 35, 41}, {20, 1031, 25}, {9, 18, 1031}, {6, 4, 16}});
  for (int m = 9; m <= 16; ++m) {
    for (const int n : {8, 16, 29, 32, 45, 48}) sizes.push_back({m, 7, n});
  }
  for (const auto& [m, k, n] : sizes) {
    for (int form = 0; form < 8; ++form) {
      const at::Tensor a = form & 1 ? Fenced(Sample({k, m})).t() : Fenced(Sample({m, k}));
      const at::Tensor b = form & 2 ? Fenced(Sample({n, k})).t() : Fenced(Sample({k, n}));
      const at::Tensor start = Random({m, n}, form & 4 ? type_ : at::kFloat);
      const at::Tensor exact = at::mm(a.to(at::kDouble), b.to(at::kDouble));
      for (const Write write : {Write::kReplace, Write::kAdd}) {
        const at::Tensor out = Fenced(write == Write::kAdd ? start : at::full_like(start, NAN));
        fused_.Multiply(a, b, out, write);
        EXPECT_TRUE(Close(out, write == Write::kAdd ? exact + start : exact, out.scalar_type())) << form;
      }
    }
  }
}

TEST_P(FusedTest, GroupsWithAnIdleOne) {
  const std::vector<int64_t> rows = {7, 0, 1, 35};
  const at::Tensor x = Sample({43, 24}), dy = Sample({43, 40}), weights = Sample({4, 40, 24});
  const at::Tensor member_TG = at::one_hot(at::repeat_interleave(at::tensor(rows))).to(TestDevice(), at::kDouble);
  const at::Tensor y = at::full_like(dy, NAN);
  fused_.MultiplyGroups(x, weights.mT(), rows, y);
  EXPECT_TRUE(Close(y, at::einsum("tg,ti,goi->to", {member_TG, x.to(at::kDouble), weights.to(at::kDouble)}), type_));
  const at::Tensor sum = at::full_like(weights, NAN, at::kFloat);
  fused_.MultiplyWithinGroups(dy, x, rows, sum, Write::kReplace);
  fused_.MultiplyWithinGroups(dy, x, rows, sum, Write::kAdd);
  EXPECT_TRUE(Close(sum, 2 * at::einsum("tg,to,ti->goi", {member_TG, dy.to(at::kDouble), x.to(at::kDouble)})));
}

TEST_P(FusedTest, Norms) {
  for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
    for (const int64_t width : kWidths) {
      for (const std::vector<int64_t>& shape : {std::vector<int64_t>{71, width}, {35, 3, width}}) {
        const at::Tensor x = Fenced(Sample(shape) + 1), dy = Sample(shape), gain = Sample({width});
        const at::Tensor shift = kind == NormKind::kLayer ? Sample({width}) : at::Tensor();
        const at::Tensor residual = shape.size() == 2 ? Sample(shape) : at::Tensor();
        Compare([&](const Kernels& kernels) {
          const at::Tensor dx = Fenced(dy);
          const NormGradients sums = kernels.NormalizeBackward(kind, dx, x, gain, 0.1, residual);
          return Results{kernels.Normalize(kind, x, gain, shift, 0.1), dx, sums.gain, sums.shift};
        });
      }
    }
  }
}

TEST_P(FusedTest, Activations) {
  for (const ActivationKind kind : {ActivationKind::kSwiGlu, ActivationKind::kGelu, ActivationKind::kFastGelu}) {
    for (const int64_t width : kWidths) {
      const at::Tensor x = Fenced(Sample({71, kind == ActivationKind::kSwiGlu ? 2 * width : width}) * 3);
      // Far into both tails.
      x[0][0] = 200;
      x[1][0] = -200;
      const at::Tensor dy = Sample({71, width});
      Compare([&](const Kernels& kernels) {
        return Results{kernels.Activate(kind, x), kernels.ActivateBackward(kind, dy, x)};
      });
    }
  }
}

TEST_P(FusedTest, DropoutWithBiasAndResidual) {
  for (const int64_t width : kWidths) {
    for (int form = 0; form < 8; ++form) {
      const DropoutSite site{.rate = form & 1 ? 0.25 : 0, .key = 77};
      const at::Tensor x = Fenced(Sample({71, width})), bias = form & 2 ? Sample({width}) : at::Tensor();
      const at::Tensor residual = form & 4 ? Sample({71, width}) : at::Tensor();
      Compare([&](const Kernels& kernels) {
        return Results{kernels.Dropout(site, x, Indexes(71, 1'000'000'007, INT64_MAX), bias, residual)};
      });
    }
  }
}

TEST_P(FusedTest, Rotation) {
  for (const int64_t pairs : kWidths) {
    const at::Tensor x = Sample({35, 3, 2 * pairs}), angle = Random({13, pairs});
    Compare([&](const Kernels& kernels) {
      Results turned = {Fenced(x), Fenced(x)};
      kernels.Rotate(turned[0], {angle.cos(), angle.sin(), Indexes(35, 5, 13)}, Turn::kForward);
      kernels.Rotate(turned[1], {angle.cos(), angle.sin(), Indexes(35, 5, 13)}, Turn::kBack);
      return turned;
    });
  }
}

// The reference is on the CPU, since a GPU has only one attention.
TEST_P(FusedTest, Attention) {
  for (const std::vector<int64_t>& starts : {std::vector<int64_t>{0, 195, 390}, {0, 1, 65, 195, 258, 259, 324, 390}}) {
    for (const auto& [kv_heads, dim] : {std::pair<int64_t, int64_t>{1, 10}, {2, 64}, {4, 24}}) {
      const at::Tensor joint = Sample({390, 4 + 2 * kv_heads, dim}), dy = Sample({390, 4, dim});
      const auto parts = [&](const at::Tensor& x) {
        const auto split = x.split_with_sizes({4, kv_heads, kv_heads}, 1);
        return Qkv{split[0], split[1], split[2]};
      };
      const Attended expected = Kernels().Attend(parts(joint.cpu()), Documents(195, starts), true);
      const Attended found = fused_.Attend(parts(joint), Documents(195, starts), true);
      EXPECT_TRUE(Close(found.out_TAD.cpu(), expected.out_TAD, type_));
      const Qkv expected_grads = parts(at::empty_like(joint.cpu())), grads = parts(at::full_like(joint, NAN));
      expected.backward(dy.cpu(), expected_grads);
      found.backward(dy, grads);
      for (int i = 0; i < 3; ++i) EXPECT_TRUE(Close(grads[i].cpu(), expected_grads[i], type_)) << i;
    }
  }
}

TEST_P(FusedTest, CombiningRows) {
  for (const int64_t width : kWidths) {
    for (const int64_t admitted : {0, 80, 105}) {
      const at::Tensor places = Indexes(105, 11, 105).view({35, 3});
      const at::Tensor rows = at::where(places < admitted, places, -1), weights = Random({35, 3});
      const at::Tensor x = Sample({admitted, width}), dy = Sample({35, width}), start = Random({35, width});
      Compare([&](const Kernels& kernels) {
        const auto [dx, d_weights] = kernels.CombineRowsBackward(dy, x, rows, weights);
        return Results{kernels.CombineRows(x, rows, weights, {}), kernels.CombineRows(x, rows, {}, start), dx,
                       d_weights};
      });
    }
  }
}

TEST_P(FusedTest, CrossEntropy) {
  for (const int64_t vocab : {3, 17, 1025, 50257}) {
    const at::Tensor logits = Sample({9, vocab}) * 4, labels = Indexes(9, 7, vocab + 2) - 1, weights = Random({9});
    const at::Tensor log_sums = logits.to(at::kFloat).logsumexp(1) + 0.5;
    Compare([&](const Kernels& kernels) {
      const at::Tensor gradient = Fenced(logits);
      const at::Tensor summary = kernels.SummarizeLogits(gradient, labels);
      kernels.LogitsToGradient(gradient, labels, log_sums, weights);
      return Results{summary, gradient};
    });
  }
}

TEST_P(FusedTest, FlatPasses) {
  const AdamTerms terms{.grad_factor = 0.37,
                        .beta1 = 0.9,
                        .beta2 = 0.95,
                        .correction1 = 0.2,
                        .correction2 = 0.1,
                        .eps = 1e-3,
                        .decay = 0.1};
  for (const int64_t size : {1, 15, 17, 70001}) {
    const at::Tensor start = Random({4, size + 1}).slice(1, 1);
    start[3].abs_();
    EXPECT_TRUE(fused_.SumOfBits(start[0]).equal(Kernels().SumOfBits(start[0])));
    EXPECT_TRUE(Close(fused_.SumOfSquares(start[0]), Kernels().SumOfSquares(start[0])));
    Compare([&](const Kernels& kernels) {
      const at::Tensor state = start.clone();
      kernels.AdamUpdate({state[0], state[1], state[2], state[3]}, terms, 0.5);
      return state.unbind();
    });
  }
}

TEST_P(FusedTest, NormGradientsOfManyRows) {
  const at::Tensor x = Sample({2051, 5}), dy = Sample({2051, 5}), gain = Sample({5});
  Compare([&](const Kernels& kernels) {
    const at::Tensor dx = dy.clone();
    return Results{kernels.NormalizeBackward(NormKind::kRms, dx, x, gain, 0.1, {}).gain, dx};
  });
}

// The loss scaler learns of an overflow only if it reaches a gradient.
TEST_P(FusedTest, NothingHidesAValueThatIsNotFinite) {
  const auto spoiled = [](const at::Tensor& x) { return !x.isfinite().all().item<bool>(); };
  for (const float bad : {NAN, INFINITY}) {
    for (const int64_t column : {0, 37}) {
      const at::Tensor x = Sample({5, 38}), good = Sample({5, 38}), gain = Sample({38}), ids = Indexes(5, 1, 5);
      x[2][column] = bad;
      for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
        EXPECT_TRUE(spoiled(fused_.Normalize(kind, x, gain, gain, 1e-5)));
        EXPECT_TRUE(spoiled(fused_.NormalizeBackward(kind, x.clone(), good, gain, 1e-5, {}).gain));
      }
      for (const ActivationKind kind : {ActivationKind::kSwiGlu, ActivationKind::kGelu, ActivationKind::kFastGelu}) {
        EXPECT_TRUE(spoiled(fused_.Activate(kind, x)));
      }
      EXPECT_TRUE(spoiled(fused_.Dropout({.rate = 0.9}, x, ids, {}, {})));
      EXPECT_TRUE(spoiled(fused_.SumOfSquares(x.flatten().to(at::kFloat))));
      const at::Tensor logits = x.clone();
      fused_.LogitsToGradient(logits, ids, fused_.SummarizeLogits(x, ids).select(1, 0), Random({5}));
      EXPECT_TRUE(spoiled(logits));
      const Qkv in = {x.view({5, 1, 38}), good.view({5, 1, 38}), good.view({5, 1, 38})};
      const Attended attended = fused_.Attend(in, Documents(5, {0, 5}), true);
      const Qkv grads = {at::zeros_like(in[0]), at::zeros_like(in[0]), at::zeros_like(in[0])};
      attended.backward(in[1], grads);
      EXPECT_TRUE(spoiled(grads[1]));
    }
  }
  const at::Tensor largest =
      at::full({1, 19}, type_ == at::kHalf ? 6e4 : 3e38, at::TensorOptions(TestDevice()).dtype(type_));
  EXPECT_TRUE(fused_.Dropout({}, largest, Indexes(1, 1, 1), {}, largest).isinf().all().item<bool>());
}

}  // namespace
}  // namespace muster
