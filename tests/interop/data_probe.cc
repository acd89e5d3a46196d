// Lets the Python tests see Muster's tokens without a model. Reads {"spec": JOB} and either "texts" or "chunk_bytes"
// from standard input, and prints the ids of each text, or the rows of data.eval.
#include <iostream>
#include <nlohmann/json.hpp>

#include "common/base/json.h"
#include "common/job/resolve_data.h"
#include "tests/support/scratch.h"
#include "worker/engine/data/dataset.h"
#include "worker/engine/tokenizer/tokenizer.h"

namespace muster {
namespace {

using nlohmann::json;

json EncodeTexts(const v1::DataSpec& data, const json& texts) {
  const auto tokenizer = Must(LoadTokenizer(data.tokenizer()));
  json result = {{"size", tokenizer->size()}, {"eod_id", data.eod_id()}, {"prompt_start", json::array()}};
  if (tokenizer->prompt_start()) result["prompt_start"].push_back(*tokenizer->prompt_start());
  for (const json& text : texts) {
    const std::vector<int32_t> ids = tokenizer->Encode(text.get<std::string>());
    result["ids"].push_back(ids);
    result["decoded"].push_back(tokenizer->Decode(ids));
  }
  return result;
}

json ReadEvalRows(const v1::JobSpec& spec, int64_t chunk_bytes) {
  const ScratchDir cache;
  const auto dataset = Must(OpenEvalData(spec, {.cache_dir = cache.path(), .chunk_bytes = chunk_bytes}));
  json rows;
  for (int64_t cursor = 0; cursor < *dataset->size(); ++cursor) {
    const Row row = dataset->ReadRow(cursor);
    rows.push_back({{"tokens", row.tokens}, {"labels", row.labels}});
  }
  return rows;
}

json Probe(const json& request) {
  v1::JobSpec spec;
  Must(FromJson(request.at("spec").dump(), &spec));
  Diagnostics diagnostics;
  ResolveData(spec.mutable_data(), &diagnostics);
  if (!diagnostics.empty()) throw std::runtime_error(diagnostics.list().front().message);
  return request.contains("texts") ? EncodeTexts(spec.data(), request.at("texts"))
                                   : ReadEvalRows(spec, request.at("chunk_bytes"));
}

}  // namespace
}  // namespace muster

int main() {
  try {
    std::cout << muster::Probe(nlohmann::json::parse(std::cin)) << '\n';
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
