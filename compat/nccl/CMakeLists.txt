# cliq is linked in, so that the one file can be preloaded, copied or linked to anywhere.
file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(cliq_nccl SHARED ${sources})
set_target_properties(cliq_nccl PROPERTIES OUTPUT_NAME nccl SOVERSION 2 LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/cliq)
target_include_directories(cliq_nccl INTERFACE ${PROJECT_SOURCE_DIR}/compat)
target_link_libraries(cliq_nccl PRIVATE cliq_static m)
# For --wrap, see environment.c.
target_link_options(cliq_nccl PRIVATE -Wl,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map,-z,nodelete
                    -Wl,--wrap=getenv)
add_dependencies(cliq_command cliq_nccl)
