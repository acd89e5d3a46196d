#include "worker/engine/data/end_tokens.h"

#include <algorithm>

#include "common/base/files.h"
#include "common/base/json_file.h"
#include "common/base/status.h"
#include "common/formats/config_json.h"
#include "common/formats/run_assets.h"

namespace muster {

absl::StatusOr<std::vector<int32_t>> AllEndTokens(const std::vector<int32_t>& of_turns, const v1::DataSpec& data,
                                                  const std::filesystem::path& home, int vocab) {
  std::vector<int32_t> ends;
  const auto add = [&](const nlohmann::json& id) {
    if (!id.is_number_integer() || id < 0 || id >= vocab) return;
    if (std::ranges::count(ends, id.get<int32_t>()) == 0) ends.push_back(id.get<int32_t>());
  };
  for (const int32_t id : of_turns) add(id);
  if (data.has_eod_id()) add(data.eod_id());
  for (const std::string_view name : {kGenerationConfigFile, kConfigFile}) {
    if (home.empty() || !PathExists(home / name)) continue;
    ASSIGN_OR_RETURN(const nlohmann::json config, ReadJsonObject(home / name));
    // A single number counts as a list of one.
    for (const nlohmann::json& id : JsonAt(config, "eos_token_id")) add(id);
  }
  return ends;
}

}  // namespace muster
