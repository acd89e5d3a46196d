// Gives libFuzzer the target that MUSTER_FUZZ_PARSER names.
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "absl/log/check.h"
#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const muster::FuzzTarget target = [] {
    const char* name = std::getenv("MUSTER_FUZZ_PARSER");
    CHECK(name != nullptr && muster::FuzzTargets().contains(name)) << "set MUSTER_FUZZ_PARSER to a parser's name";
    return muster::FuzzTargets().at(name);
  }();
  target({reinterpret_cast<const char*>(data), size}).IgnoreError();
  return 0;
}
