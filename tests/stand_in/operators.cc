// Every operator of the stand-in is the CPU's, on aliases of its tensors. Those below the fallback are CUDA's alone, or
// must behave as CUDA's do.

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>

#include "tests/stand_in/ledger.h"
#include "worker/engine/kernels/samples.h"

namespace muster::stand_in {
namespace {

void Synchronize() { HostWaitsFor(EndOf(ThisThread().stream)); }

// One call's tensors, on their way to the CPU and back.
class Operands {
 public:
  explicit Operands(std::string name) : name_(std::move(name)) {}

  at::Tensor ToHost(const at::Tensor& x, const c10::AliasInfo* aliasing = nullptr) {
    if (!x.defined()) return x;
    const bool writes = aliasing != nullptr && aliasing->isWrite();
    if (x.is_cpu()) {
      if (x.dim() > 0 || writes) Fault("mixed devices: " + name_ + " is given a tensor in host memory");
      return x;
    }
    // A view reads nothing.
    if (aliasing == nullptr) Touch(x, /*writes=*/false);
    return operands_.emplace_back(x, HostAlias(x), writes).alias;
  }

  c10::IValue ToHost(const c10::IValue& value, const c10::AliasInfo* aliasing) {
    if (value.isTensor()) return ToHost(value.toTensor(), aliasing);
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
    c10::impl::GenericList list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) list.set(i, ToHost(list.get(i), aliasing));
    return list;
  }

  void NoteWrites() const {
    for (const Operand& operand : operands_) {
      if (!operand.written) continue;
      FollowAlias(operand.tensor, operand.alias);
      Touch(operand.tensor, /*writes=*/true);
    }
  }

  at::Tensor ToDevice(const at::Tensor& result) const {
    if (!result.defined()) return result;
    for (const auto& [tensor, alias, written] : operands_) {
      if (written && result.is_same(alias)) return tensor;
    }
    for (const auto& [tensor, alias, written] : operands_) {
      if (result.is_alias_of(alias)) return OnDevice(result, tensor);
    }
    at::Tensor fresh = OnDevice(result);
    Touch(fresh, /*writes=*/true);
    return fresh;
  }

  c10::IValue ToDevice(const c10::IValue& value) const {
    if (value.isTensor()) return ToDevice(value.toTensor());
    if (!value.isTensorList()) return value;
    std::vector<at::Tensor> tensors = value.toTensorVector();
    for (at::Tensor& tensor : tensors) tensor = ToDevice(tensor);
    return tensors;
  }

 private:
  struct Operand {
    at::Tensor tensor;
    at::Tensor alias;
    bool written;
  };

  std::string name_;
  std::vector<Operand> operands_;
};

void RunOnCpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Operands operands(schema.name());
  const size_t first = stack->size() - schema.arguments().size();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = operands.ToHost((*stack)[i], schema.arguments()[i - first].alias_info());
  }
  // The host needs a value, or the size of a result. Indexing has turned its masks into indexes by now.
  const bool sized_by_values = op.hasTag(at::Tag::dynamic_output_shape) && schema.name() != "aten::index";
  if (sized_by_values || op.hasTag(at::Tag::data_dependent_output)) Synchronize();
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  operands.NoteWrites();
  for (size_t i = first; i < stack->size(); ++i) {
    // So that reading what nothing has written shows.
    if (schema.name().starts_with("aten::empty")) {
      const c10::Storage& memory = (*stack)[i].toTensor().storage();
      std::fill_n(static_cast<char*>(memory.mutable_data()), memory.nbytes(), -1);
    }
    (*stack)[i] = operands.ToDevice((*stack)[i]);
  }
}

at::Tensor& Copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (!from.is_cpu()) Touch(from, /*writes=*/false);
  if (!to.is_cpu()) Touch(to, /*writes=*/true);
  const auto copy = [&] { (to.is_cpu() ? to : HostAlias(to)).copy_(from.is_cpu() ? from : HostAlias(from)); };
  if (to.numel() == 0 || (!to.is_cpu() && !from.is_cpu())) return copy(), to;
  const at::Tensor& on_host = to.is_cpu() ? to : from;
  (to.is_cpu() ? ThisThread().counts.bytes_downloaded : ThisThread().counts.bytes_uploaded) += on_host.nbytes();
  // LibTorch converts and gathers in pageable memory.
  if (non_blocking && IsPinned(on_host) && on_host.is_contiguous() && to.dtype() == from.dtype()) {
    CopyWithPinned(on_host, /*writes=*/to.is_cpu(), copy);
  } else {
    Synchronize();
    copy();
  }
  return to;
}

void RecordStream(at::Tensor& x, c10::Stream stream) { NoteUsedOn(x, static_cast<int>(stream.id())); }

at::Tensor& AddProductInFp32(const at::Tensor& start, const at::Tensor& a, const at::Tensor& b, at::ScalarType type,
                             const at::Scalar& beta, const at::Scalar& alpha, at::Tensor& out) {
  TORCH_CHECK(type == at::kFloat && out.scalar_type() == type && a.scalar_type() == b.scalar_type());
  return at::addmm_out(out, start, a.to(type), b.to(type), beta, alpha);
}

// Hopper's kernel. It leaves the rows of no group as they were, and may do so with the product of a group of no rows.
at::Tensor GroupedProduct(const at::Tensor& a, const at::Tensor& b, const std::optional<at::Tensor>& ends,
                          const std::optional<at::Tensor>& /*bias*/, std::optional<at::ScalarType> /*type*/) {
  TORCH_CHECK(a.scalar_type() == at::kBFloat16 && a.storage_offset() % 8 == 0 && b.storage_offset() % 8 == 0);
  Operands operands("_grouped_mm");
  const at::Tensor ends_G = operands.ToHost(ends.value());
  at::Tensor result = at::_grouped_mm(operands.ToHost(a), operands.ToHost(b), ends_G);
  if (b.dim() == 3) result.slice(0, ends_G[-1].item<int64_t>()).fill_(NAN);
  if (b.dim() == 2) result.index_put_({ends_G.diff(1, 0, ends_G.new_zeros({1})) == 0}, NAN);
  return operands.ToDevice(result);
}

// FlashAttention's form for documents of several lengths, by the CPU's kernel. `starts` has its arguments from the
// queries' starts on, and `rule` those from the scale on.
Attended AttendByDocument(Operands& operands, const Qkv& in, const c10::IValue* starts, const c10::IValue* rule) {
  TORCH_CHECK(in[2].size(2) == in[0].size(2), "FlashAttention takes heads of one width");
  TORCH_CHECK(in[0].scalar_type() != at::kFloat && in[0].size(2) % 8 == 0);
  // Of the queries, and of the keys. A document's queries are its last tokens.
  std::array<std::vector<Range>, 2> documents;
  for (const int side : {0, 1}) {
    const at::Tensor on_host = operands.ToHost(starts[side].toTensor());
    const std::span all(on_host.const_data_ptr<int32_t>(), on_host.numel());
    TORCH_CHECK(all.back() == in[side].size(0));
    for (size_t i = 1; i < all.size(); ++i) {
      documents[side].push_back({all[i - 1], all[i] - all[i - 1]});
      TORCH_CHECK(all[i] - all[i - 1] <= starts[2 + side].toInt(), "a document is longer than FlashAttention is told");
    }
  }
  std::vector<Excerpt> excerpts;
  for (size_t i = 0; i < documents[0].size(); ++i) {
    excerpts.push_back({documents[1].at(i), {{documents[0][i], documents[1][i].size - documents[0][i].size}}});
  }
  const AttentionOptions options{
      .scores = {.window = rule[1].isNone() ? 0 : rule[1].toInt() + 1, .scale = rule[0].toOptional<double>()}};
  const Qkv on_host = {operands.ToHost(in[0]), operands.ToHost(in[1]), operands.ToHost(in[2])};
  const at::Tensor out = at::empty(in[0].sizes(), in[0].scalar_type());
  return {out, [on_host, backward = KernelsFor(out).AttendToExcerpts(on_host, excerpts, options, out)](
                   const at::Tensor& dy, const Qkv& into) { backward(dy, on_host, into); }};
}

// These two are boxed, since later releases of LibTorch add arguments.
void FlashAttention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::IValue> in = torch::jit::pop(*stack, op.schema().arguments().size());
  Operands operands(op.schema().name());
  const Qkv qkv = {in[0].toTensor(), in[1].toTensor(), in[2].toTensor()};
  stack->emplace_back(operands.ToDevice(AttendByDocument(operands, qkv, &in[3], &in[10]).out_TAD));
  for (size_t i = 1; i < op.schema().returns().size(); ++i) stack->emplace_back(qkv[0].new_empty({0}, at::kFloat));
}

void FlashAttentionBackward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::IValue> in = torch::jit::pop(*stack, op.schema().arguments().size());
  Operands operands(op.schema().name());
  const Qkv qkv = {in[1].toTensor(), in[2].toTensor(), in[3].toTensor()};
  Qkv grads;
  std::ranges::transform(qkv, grads.begin(), [](const at::Tensor& x) { return at::empty(x.sizes(), x.scalar_type()); });
  AttendByDocument(operands, qkv, &in[6], &in[14]).backward(operands.ToHost(in[0].toTensor()).contiguous(), grads);
  for (const at::Tensor& grad : grads) stack->emplace_back(operands.ToDevice(grad));
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&RunOnCpu>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("copy_", Copy);
  library.impl("record_stream", RecordStream);
  library.impl("addmm.dtype_out", AddProductInFp32);
  library.impl("_grouped_mm", GroupedProduct);
  library.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<&FlashAttention>());
  library.impl("_flash_attention_backward", torch::CppFunction::makeFromBoxedFunction<&FlashAttentionBackward>());
}

}  // namespace
}  // namespace muster::stand_in
