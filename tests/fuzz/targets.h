// One function for each parser, which libFuzzer and the replay test both call.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace muster {

// Returns the parser's verdict on the input. It aborts if what the parser accepted breaks a promise. An input that
// stands for several files has a form feed between them.
using FuzzTarget = absl::Status (*)(std::string_view input);

// By the name of the target's folder in tests/fuzz/corpus.
const std::map<std::string, FuzzTarget, std::less<>>& FuzzTargets();

}  // namespace muster
