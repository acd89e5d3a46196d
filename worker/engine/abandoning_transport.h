// Closing Gloo's sockets wakes nearly all of its operations. Now and then one that was under way when its peer died
// stays asleep until its timeout, and with it whoever waits for it or destroys its backend.
#pragma once

#include <memory>

#include "worker/parallel/transport.h"

namespace muster {

// As `gloo`, except that after Abort no wait blocks, and a backend that will not stop is left behind.
std::unique_ptr<Transport> AbandonStuckOperations(std::unique_ptr<Transport> gloo);

}  // namespace muster
