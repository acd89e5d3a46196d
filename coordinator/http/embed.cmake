# Writes the definition of Assets() (assets.h) to OUTPUT. FILES are separated by "|".

string(REPLACE "|" ";" files "${FILES}")
set(entries "")
foreach(path ${files})
  get_filename_component(name ${path} NAME)
  file(SIZE ${path} size)
  file(READ ${path} hex HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" escaped "${hex}")
  string(APPEND entries "    {\"${name}\", {\"${escaped}\", ${size}}},\n")
endforeach()
file(WRITE ${OUTPUT} "#include \"coordinator/http/assets.h\"

std::span<const muster::coordinator::Asset> muster::coordinator::Assets() {
  static constexpr Asset kAssets[] = {\n${entries}  };
  return kAssets;
}
")
