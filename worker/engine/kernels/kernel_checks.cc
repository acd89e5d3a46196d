#include "worker/engine/kernels/kernel_checks.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <array>
#include <cmath>
#include <functional>

#include "worker/engine/kernels/samples.h"

namespace muster {
namespace {

using Results = std::vector<at::Tensor>;
constexpr std::array<int64_t, 9> kWidths = {3, 7, 15, 16, 17, 33, 129, 1031, 1032};

// Each check throws at its first failure.
class KernelChecker {
 public:
  KernelChecker(const Kernels& fused, at::Device device, at::ScalarType type)
      : fused_(fused), device_(device), type_(type) {}

  KernelFindings Run() {
    KernelFindings findings;
    for (const auto& [name, check] : {std::pair{"products", &KernelChecker::Products},
                                      {"grouped products", &KernelChecker::GroupedProducts},
                                      {"norms", &KernelChecker::Norms},
                                      {"activations", &KernelChecker::Activations},
                                      {"dropout", &KernelChecker::Dropout},
                                      {"RoPE", &KernelChecker::Rope},
                                      {"attention", &KernelChecker::Attention},
                                      {"attention to excerpts", &KernelChecker::AttentionToExcerpts},
                                      {"combining experts", &KernelChecker::CombiningRows},
                                      {"cross-entropy", &KernelChecker::CrossEntropy},
                                      {"flat buffers", &KernelChecker::FlatBuffers},
                                      {"values that are not finite", &KernelChecker::NonFiniteValues}}) {
      try {
        for (const bool aligned : {false, true}) {
          aligned_ = aligned;
          (this->*check)();
        }
      } catch (const c10::Error& error) {
        findings.failures.push_back(c10::str(name, ": ", error.what_without_backtrace()));
      }
    }
    findings.comparisons = comparisons_;
    return findings;
  }

 private:
  // The middle columns of a wider tensor whose others are NaN, so that a kernel which strays is noticed.
  at::Tensor Fenced(const at::Tensor& x) const {
    const at::Tensor rows = x.flatten(1);
    const int64_t width = rows.size(1), before = aligned_ ? 8 : 1, after = aligned_ ? 16 - width % 8 : 2;
    return at::constant_pad_nd(rows, {before, after}, NAN).narrow(1, before, width).unflatten(1, x.sizes().slice(1));
  }
  at::Tensor Sample(at::IntArrayRef shape) const { return RandomTensor(shape, type_, device_); }
  at::Tensor Fp32Sample(at::IntArrayRef shape) const { return RandomTensor(shape, at::kFloat, device_); }
  at::Tensor Indexes(int64_t count, int64_t factor, int64_t limit) const {
    return (at::arange(count, at::kLong) * factor % limit).to(device_);
  }

  void Expect(bool holds, const std::string& complaint) {
    ++comparisons_;
    TORCH_CHECK(holds, complaint);
  }

  void ExpectClose(const at::Tensor& value, const at::Tensor& expected, at::ScalarType type, const std::string& what) {
    const std::string difference = DescribeDifference(value, expected, type);
    Expect(difference.empty(), what + " has " + difference);
  }

  // `run` leaves its inputs as they are. A result in fp32 is held to fp32's rounding.
  void Compare(const std::function<Results(const Kernels&)>& run) {
    const Results expected = run(Kernels());
    const Results found = run(fused_);
    const Results again = run(fused_);
    for (size_t i = 0; i < expected.size(); ++i) {
      const std::string what = c10::str("result ", i);
      TORCH_CHECK(found[i].defined() == expected[i].defined(), what, " is missing, or should be");
      if (!found[i].defined()) continue;
      TORCH_CHECK(found[i].scalar_type() == expected[i].scalar_type(), what, " is in ", found[i].scalar_type());
      ExpectClose(found[i], expected[i], found[i].scalar_type() == at::kDouble ? at::kFloat : found[i].scalar_type(),
                  what);
      TORCH_CHECK(found[i].equal(again[i]), what, " does not repeat");
    }
  }

  void Products() {
    std::vector<std::array<int, 3>> sizes = {{1, 37, 19},    {37, 1, 19}, {37, 19, 1},
                                             {67, 131, 259}, {5, 0, 3},   {0, 5, 3}};
    // Several blocks along each side, and every height and width of the CPU's last tile.
    sizes.insert(sizes.end(), {{2411, 35, 41}, {20, 1031, 25}, {9, 18, 1031}, {6, 4, 16}});
    for (int m = 9; m <= 16 && !aligned_; ++m) {
      for (const int n : {8, 16, 29, 32, 45, 48}) sizes.push_back({m, 7, n});
    }
    for (const auto& [m, k, n] : sizes) {
      for (int form = 0; form < 8; ++form) {
        const at::Tensor a = form & 1 ? Fenced(Sample({k, m})).t() : Fenced(Sample({m, k}));
        const at::Tensor b = form & 2 ? Fenced(Sample({n, k})).t() : Fenced(Sample({k, n}));
        const at::Tensor start = form & 4 ? Sample({m, n}) : Fp32Sample({m, n});
        const at::Tensor exact = at::mm(a.to(at::kDouble), b.to(at::kDouble));
        for (const Write write : {Write::kReplace, Write::kAdd}) {
          const at::Tensor out = Fenced(write == Write::kAdd ? start : at::full_like(start, NAN));
          fused_.Gemm(a, b, out, write);
          ExpectClose(out, write == Write::kAdd ? exact + start : exact, out.scalar_type(), c10::str("form ", form));
        }
      }
    }
  }

  // With idle groups, and with rows of NaN that belong to none.
  void GroupedProducts() {
    const at::Tensor rows = at::tensor({0, 7, 0, 1, 135, 0}, at::kLong);
    const int64_t used = 143, inputs = aligned_ ? 24 : 21, outputs = aligned_ ? 136 : 37;
    const RowGroups groups(rows.cumsum(0, at::kInt).to(device_));
    const at::Tensor x = Sample({used, inputs}), dy = Sample({used, outputs}), weights = Sample({6, outputs, inputs});
    const auto padded = [](const at::Tensor& a) { return at::constant_pad_nd(a, {0, 0, 0, 5}, NAN); };
    const at::Tensor member_TG = at::one_hot(at::repeat_interleave(rows), 6).to(device_, at::kDouble);
    const auto exact = [&](const char* formula, const at::Tensor& a, const at::Tensor& b) {
      return at::einsum(formula, {member_TG, a.to(at::kDouble), b.to(at::kDouble)});
    };
    ExpectClose(fused_.GroupedGemm(padded(x), weights.mT(), groups).narrow(0, 0, used),
                exact("tg,ti,goi->to", x, weights), type_, "the output");
    ExpectClose(fused_.GroupedGemm(padded(dy), weights, groups).narrow(0, 0, used), exact("tg,to,goi->ti", dy, weights),
                type_, "the input's gradient");
    const at::Tensor sum = at::full_like(weights, NAN, at::kFloat);
    for (const Write write : {Write::kReplace, Write::kAdd}) {
      fused_.GemmWithinGroups(padded(dy), padded(x), groups, sum, write);
    }
    const bool may_round = type_ == at::kBFloat16 && &fused_ != &KernelsFor(at::kCPU);
    ExpectClose(sum, 2 * exact("tg,to,ti->goi", dy, x), may_round ? type_ : at::kFloat, "the weights' gradient");
  }

  void Norms() {
    std::vector<std::vector<int64_t>> shapes = {{16411, 8}};
    for (const int64_t width : kWidths) shapes.insert(shapes.end(), {{71, width}, {35, 3, width}});
    for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
      for (const std::vector<int64_t>& shape : shapes) {
        const at::Tensor x = Fenced(Sample(shape) + 1), dy = Sample(shape), gain = Sample({shape.back()});
        const at::Tensor shift = kind == NormKind::kLayer ? Sample({shape.back()}) : at::Tensor();
        const at::Tensor residual = shape.size() == 2 ? Sample(shape) : at::Tensor();
        Compare([&](const Kernels& kernels) {
          const at::Tensor dx = Fenced(dy);
          const NormGradients sums = kernels.NormalizeBackward(kind, dx, x, gain, 0.1, residual);
          const auto [sum, normed] = kernels.AddAndNormalize(kind, x.contiguous(), dy, gain, shift, 0.1);
          // Recomputing starts from the sum.
          TORCH_CHECK(normed.equal(kernels.Normalize(kind, sum, gain, shift, 0.1)), "the fused sum changes the norm");
          return Results{kernels.Normalize(kind, x, gain, shift, 0.1), dx, sums.gain, sums.shift, sum, normed};
        });
      }
    }
  }

  void Activations() {
    for (const ActivationKind kind :
         {ActivationKind::kSwiGlu, ActivationKind::kGeGlu, ActivationKind::kGelu, ActivationKind::kFastGelu}) {
      for (const int64_t width : kWidths) {
        const at::Tensor x = Fenced(Sample({71, IsGated(kind) ? 2 * width : width}) * 3);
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

  void Dropout() {
    for (const int64_t width : kWidths) {
      for (int form = 0; form < 8; ++form) {
        const DropoutSite site{.rate = form & 1 ? 0.25 : 0, .key = 77, .first_column = form / 2};
        const at::Tensor x = Fenced(Sample({71, width})), bias = form & 2 ? Sample({width}) : at::Tensor();
        const at::Tensor residual = form & 4 ? Sample({71, width}) : at::Tensor();
        Compare([&](const Kernels& kernels) {
          return Results{kernels.Dropout(site, x, Indexes(71, 1'000'000'007, INT64_MAX), bias, residual)};
        });
      }
    }
  }

  void Rope() {
    for (const int64_t pairs : kWidths) {
      const at::Tensor x = Sample({35, 3, 2 * pairs}), angle = Fp32Sample({13, pairs});
      Compare([&](const Kernels& kernels) {
        Results turned = {Fenced(x), Fenced(x)};
        kernels.ApplyRope(turned[0], {angle.cos(), angle.sin(), Indexes(35, 5, 13)}, Turn::kForward);
        kernels.ApplyRope(turned[1], {angle.cos(), angle.sin(), Indexes(35, 5, 13)}, Turn::kBack);
        return turned;
      });
    }
  }

  // The reference is on the CPU, since a GPU has only one attention.
  void Attention() {
    using Starts = std::vector<int64_t>;
    const Starts starts = aligned_ ? Starts{0, 195, 390} : Starts{0, 1, 65, 195, 258, 259, 324, 390};
    struct Heads {
      int64_t kv_heads, dim, value_dim;
      ScoreRule scores;
    };
    for (const Heads& heads : {Heads{1, 10, 10},
                               {2, 64, 64},
                               {4, 24, 24},
                               {2, 16, 16, {.window = 70}},
                               {4, 24, 16, {.window = 9, .scale = 0.15}}}) {
      const at::Tensor joint = Sample({390, 4 + 2 * heads.kv_heads, heads.dim}), dy = Sample({390, 4, heads.value_dim});
      const auto parts = [&](const at::Tensor& x) {
        const auto split = x.split_with_sizes({4, heads.kv_heads, heads.kv_heads}, 1);
        return Qkv{split[0], split[1], split[2].narrow(2, 0, heads.value_dim)};
      };
      const auto run = [&](const Kernels& kernels, at::Device device) {
        AttentionOptions options = PackedDocuments(195, starts, device);
        options.scores = heads.scores;
        const Attended attended = kernels.Attend(parts(joint.to(device)), options, true);
        const Qkv grads = parts(at::full_like(joint.to(device), NAN));
        attended.backward(dy.to(device), grads);
        return Results{attended.out_TAD, grads[0], grads[1], grads[2]};
      };
      const Results expected = run(Kernels(), at::kCPU), found = run(fused_, device_), again = run(fused_, device_);
      for (size_t i = 0; i < found.size(); ++i) {
        ExpectClose(found[i], expected[i], type_, c10::str("result ", i));
        TORCH_CHECK(found[i].equal(again[i]), "result ", i, " does not repeat");
      }
    }
  }

  // The second context rank's share of two documents, against the plain kernel on the CPU.
  void AttentionToExcerpts() {
    const std::vector<Excerpt> excerpts = {{{0, 200}, {{{0, 70}, 30}, {{70, 65}, 135}}},
                                           {{200, 90}, {{{135, 1}, 89}}, 200}};
    const Qkv in = {Sample({136, 4, 32}), Sample({290, 2, 32}), Sample({290, 2, 32})};
    const at::Tensor dy = Sample({136, 4, 32});
    for (const auto& [window, dropout] : {std::pair{0, 0.0}, {40, 0.0}, {0, 0.2}}) {
      const auto run = [&](const Kernels& kernels, at::Device device) {
        const AttentionOptions options{.dropout = {.rate = dropout, .key = 5},
                                       .dropout_ids_TA = at::arange(136 * 4).view({136, 4}).to(device),
                                       .scores = {.window = window}};
        const Qkv placed = {in[0].to(device), in[1].to(device), in[2].to(device)};
        const Qkv grads = {at::full_like(placed[0], NAN), at::full_like(placed[1], NAN), at::full_like(placed[2], NAN)};
        const at::Tensor out = at::full_like(placed[0], NAN);
        kernels.AttendToExcerpts(placed, excerpts, options, out)(dy.to(device), placed, grads);
        return Results{out, grads[0], grads[1], grads[2]};
      };
      const Results expected = run(Kernels(), at::kCPU), found = run(fused_, device_);
      for (size_t i = 0; i < found.size(); ++i) ExpectClose(found[i], expected[i], type_, c10::str("result ", i));
    }
  }

  void CombiningRows() {
    for (const int64_t width : kWidths) {
      for (const int64_t admitted : {0, 80, 105}) {
        const at::Tensor places = Indexes(105, 11, 105).view({35, 3});
        const at::Tensor rows = at::where(places < admitted, places, -1), weights = Fp32Sample({35, 3});
        const at::Tensor x = Fenced(Sample({admitted, width})), dy = Sample({35, width});
        const at::Tensor start = Fp32Sample({35, width});
        Compare([&](const Kernels& kernels) {
          const auto [dx, d_weights] = kernels.CombineRowsBackward(dy, x, rows, weights);
          return Results{kernels.CombineRows(x, rows, weights, {}), kernels.CombineRows(x, rows, weights, dy),
                         kernels.CombineRows(x, rows, {}, start), dx, d_weights};
        });
      }
    }
  }

  void CrossEntropy() {
    for (const int64_t vocab : {3, 17, 1025, 50257}) {
      const at::Tensor logits = Sample({9, vocab}) * 4, labels = Indexes(9, 7, vocab + 2) - 1;
      const at::Tensor weights = Fp32Sample({9}), log_sums = logits.to(at::kFloat).logsumexp(1) + 0.5;
      Compare([&](const Kernels& kernels) {
        const at::Tensor gradient = Fenced(logits);
        const at::Tensor summary = kernels.SummarizeLogits(gradient, labels);
        kernels.LogitsToGradient(gradient, labels, log_sums, weights, /*z_weight=*/vocab == 17 ? 0.03F : 0);
        return Results{summary, gradient};
      });
    }
  }

  // Runs of uneven sizes with gaps between them, which must stay as they are.
  void FlatBuffers() {
    const AdamTerms terms{
        .grad_factor = 0.37, .beta1 = 0.9, .beta2 = 0.95, .correction1 = 0.2, .correction2 = 0.1, .eps = 1e-3};
    std::vector<Range> ranges;
    std::vector<AdamRun> runs;
    int64_t size = 0;
    for (const int64_t length : {1, 15, 70001, 17, 8192}) {
      ranges.push_back({aligned_ ? at::divup(size, 64) * 64 : size + 1, length});
      runs.push_back({ranges.back(), length % 2 == 0 ? 0 : 0.1, 0.5 / static_cast<double>(ranges.size())});
      size = ranges.back().start + length;
    }
    const at::Tensor start = Fp32Sample({4, size});
    start[3].abs_();
    Expect(fused_.SumOfBits(Fenced(start)[0]).equal(Kernels().SumOfBits(start[0])), "the sum of bits differs");
    Compare([&](const Kernels& kernels) {
      Results results = Fenced(start).unbind();
      const at::Tensor rounded = at::zeros_like(results[0], type_);
      const at::Tensor squares = kernels.SumsOfSquares(results[1], ranges);
      const auto bits_of_state = [&] {
        return kernels.SumOfBits(results[0]) + kernels.SumOfBits(results[2]) + kernels.SumOfBits(results[3]);
      };
      const at::Tensor before = bits_of_state();
      const at::Tensor bits =
          kernels.AdamUpdate({results[0], results[1], results[2], results[3]}, terms, runs, rounded);
      TORCH_CHECK((bits[1] - bits[0]).equal(bits_of_state() - before), "the update's checksums are wrong");
      for (const auto [first, length] : ranges) {
        TORCH_CHECK(rounded.narrow(0, first, length).equal(results[0].narrow(0, first, length).to(type_)),
                    "the rounded weights are not the master weights, rounded");
      }
      results.push_back(rounded);
      for (const at::Tensor& sum : squares.unbind()) results.push_back(sum);
      return results;
    });
  }

  // The loss scaler learns of an overflow only if it reaches a gradient.
  void NonFiniteValues() {
    const auto expect_spoiled = [&](const at::Tensor& x, const char* kernel) {
      Expect(!x.isfinite().all().item<bool>(), c10::str(kernel, " hides one"));
    };
    const int64_t width = aligned_ ? 48 : 38;
    for (const float bad : {NAN, INFINITY}) {
      for (const int64_t column : {0, 37}) {
        const at::Tensor x = Sample({5, width}), good = Sample({5, width}), gain = Sample({width});
        const at::Tensor ids = Indexes(5, 1, 5);
        x[2][column] = bad;
        for (const NormKind kind : {NormKind::kRms, NormKind::kLayer}) {
          expect_spoiled(fused_.Normalize(kind, x, gain, gain, 1e-5), "a norm");
          expect_spoiled(fused_.NormalizeBackward(kind, x.clone(), good, gain, 1e-5, {}).gain, "a norm's backward");
        }
        for (const ActivationKind kind :
             {ActivationKind::kSwiGlu, ActivationKind::kGeGlu, ActivationKind::kGelu, ActivationKind::kFastGelu}) {
          expect_spoiled(fused_.Activate(kind, x), "an activation");
        }
        expect_spoiled(fused_.Dropout({.rate = 0.9}, x, ids, {}, {}), "dropout");
        expect_spoiled(fused_.SumsOfSquares(x.flatten().to(at::kFloat), std::array{Range{0, x.numel()}}), "a sum");
        const at::Tensor logits = x.clone();
        fused_.LogitsToGradient(logits, ids, fused_.SummarizeLogits(x, ids).select(1, 0), Fp32Sample({5}), 0);
        expect_spoiled(logits, "cross-entropy");
        const Qkv in = {x.unsqueeze(1), good.unsqueeze(1), good.unsqueeze(1)};
        const Qkv grads = {at::zeros_like(in[0]), at::zeros_like(in[0]), at::zeros_like(in[0])};
        fused_.Attend(in, PackedDocuments(5, {0, 5}, device_), true).backward(in[1], grads);
        expect_spoiled(grads[1], "attention");
      }
    }
    const at::Tensor largest = at::full_like(Sample({1, 19}), type_ == at::kHalf ? 6e4 : 3e38);
    Expect(fused_.Dropout({}, largest, Indexes(1, 1, 1), {}, largest).isinf().all().item<bool>(), "a sum saturates");
  }

  const Kernels& fused_;
  at::Device device_;
  at::ScalarType type_;
  // Whether rows start at multiples of 16 bytes, so that a GPU reads them in packs.
  bool aligned_ = false;
  int comparisons_ = 0;
};

}  // namespace

KernelFindings CheckAgainstPlainKernels(const Kernels& fused, at::Device device, at::ScalarType type) {
  return KernelChecker(fused, device, type).Run();
}

}  // namespace muster
