// Places at which a test can make a process fail on purpose. They do nothing unless MUSTER_FAULT_DIR is set.
#pragma once

#include <string_view>

#include "absl/status/status.h"

namespace muster {

inline constexpr const char* kFaultDirVariable = "MUSTER_FAULT_DIR";

// If the file `$MUSTER_FAULT_DIR/PID.NAME` exists, removes it and does what it says: `kill` or `freeze` the process,
// `hang` this thread for good, or `return`. True means that the caller should now fail in its own way.
bool FaultPoint(std::string_view name);

// Has that call return true once, in a process that was started with this one's MUSTER_FAULT_DIR. REQUIRES: it is set.
absl::Status PlantFault(int pid, std::string_view name);

}  // namespace muster
