#include "client/command.h"

namespace muster::client {

std::vector<Command> SecurityCommands() { return {}; }

}  // namespace muster::client
