// The dashboard's files and openapi.yaml, which embed.cmake puts into the program.
#pragma once

#include <span>
#include <string_view>

namespace muster::coordinator {

struct Asset {
  std::string_view name;
  std::string_view bytes;
};

std::span<const Asset> Assets();

}  // namespace muster::coordinator
