// logits_probe WEIGHTS ID...: prints a model's fp32 logits for the ids, as a JSON array [position][vocab].

#include <ATen/ATen.h>

#include <cstdio>
#include <string>
#include <vector>

#include "common/job/resolve_model.h"
#include "worker/engine/tools/tool.h"
#include "worker/engine/train/trainer.h"

int main(int argc, char** argv) {
  std::vector<int32_t> tokens;
  for (int i = 2; i < argc; ++i) tokens.push_back(std::stoi(argv[i]));
  muster::v1::JobSpec spec;
  spec.mutable_model()->set_from(argv[1]);
  spec.mutable_data()->set_tokenizer("bytes");
  muster::Diagnostics diagnostics;
  muster::ApplyModelSource(&spec, &diagnostics);
  muster::CompleteModel(/*tokenizer_size=*/0, static_cast<int>(tokens.size()), spec.mutable_model(), &diagnostics);
  for (const auto& [key, message] : diagnostics.list()) std::fprintf(stderr, "%s: %s\n", key.c_str(), message.c_str());
  if (!diagnostics.empty()) return 2;

  muster::KeyValueCache cache;
  const at::Tensor logits = muster::LoadForInference(spec)->Logits(tokens, 0, cache).cpu();
  const auto values = logits.accessor<float, 2>();
  for (int64_t position = 0; position < values.size(0); ++position) {
    std::fputs(position == 0 ? "[[" : "],[", stdout);
    for (int64_t id = 0; id < values.size(1); ++id) std::printf(id == 0 ? "%.9g" : ",%.9g", values[position][id]);
  }
  std::puts("]]");
}
