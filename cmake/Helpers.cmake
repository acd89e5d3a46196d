# The helpers in Python: scripts beside the programs, which run the package in ../lib/muster/python. In the build folder
# that is a link to the checkout's. The wheel has entry points instead.

find_program(MUSTER_PYTHON python3 REQUIRED DOC "The interpreter that has the helpers' libraries")
include(GNUInstallDirs)
foreach(name ingest track)
  set(helper ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/muster-${name})
  file(GENERATE OUTPUT ${helper}
       CONTENT "#!${MUSTER_PYTHON} -I
import os, sys
sys.path.insert(0, os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), 'lib/muster/python'))
from muster.${name}.main import main
main()
"
       FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
  install(PROGRAMS ${helper} TYPE BIN)
endforeach()
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/muster)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python ${PROJECT_BINARY_DIR}/lib/muster/python SYMBOLIC)

install(DIRECTORY python/muster DESTINATION ${CMAKE_INSTALL_BINDIR}/../lib/muster/python PATTERN __pycache__ EXCLUDE)
