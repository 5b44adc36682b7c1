# Gives the targets cliq::cliq and cliq::cliq_static.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/cliq-targets.cmake)
