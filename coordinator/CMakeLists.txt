muster_library(muster_coordinator FLAVOUR service FOLDERS core store service LIBRARIES muster_proto SQLiteCpp)
muster_program(muster-coordinator FLAVOUR service SOURCES main.cc LIBRARIES muster_coordinator CLI11::CLI11)
