# The ingest helper: a script beside the programs, which runs the Python package in ../lib/muster/python. In the build
# folder that is a link to the checkout's. The wheel has an entry point instead.

find_program(MUSTER_PYTHON python3 REQUIRED DOC "The interpreter that has the ingest helper's libraries")
set(helper ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/muster-ingest)
file(GENERATE OUTPUT ${helper}
     CONTENT "#!${MUSTER_PYTHON} -I
import os, sys
sys.path.insert(0, os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), 'lib/muster/python'))
from muster.ingest.main import main
main()
"
     FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/lib/muster)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/python ${PROJECT_BINARY_DIR}/lib/muster/python SYMBOLIC)

include(GNUInstallDirs)
install(PROGRAMS ${helper} TYPE BIN)
install(DIRECTORY python/muster DESTINATION ${CMAKE_INSTALL_BINDIR}/../lib/muster/python PATTERN __pycache__ EXCLUDE)
