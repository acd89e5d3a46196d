muster_program(muster FLAVOUR service FOLDERS . LIBRARIES muster_proto CLI11::CLI11)
