#include "client/command.h"

namespace muster::client {

std::vector<Command> ImportCommands() { return {}; }

}  // namespace muster::client
