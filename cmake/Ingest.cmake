# The ingest helper, as a script beside the programs that runs the checkout's Python package.

find_program(MUSTER_PYTHON python3 REQUIRED DOC "The interpreter that has the ingest helper's libraries")
file(GENERATE OUTPUT ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/muster-ingest
     CONTENT "#!${MUSTER_PYTHON} -I
import sys
sys.path.insert(0, '${PROJECT_SOURCE_DIR}/python')
from muster.ingest.main import main
main()
"
     FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
