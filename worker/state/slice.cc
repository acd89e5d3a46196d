#include "worker/state/slice.h"
