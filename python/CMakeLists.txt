# The Python package. In a build folder it is python/cliq; in a wheel it also has the library and the command.
if(SKBUILD)
  set(required REQUIRED)
endif()
find_package(Python 3.10 ${required} COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND OR CLIQ_SANITIZE) # a sanitizer's runtime cannot be loaded late
  message(STATUS "cliq: building without the Python package")
  return()
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/cliq)
file(GLOB sources CONFIGURE_DEPENDS native/*.c)
add_library(cliq_python MODULE ${sources})
set_target_properties(cliq_python PROPERTIES PREFIX "" OUTPUT_NAME _native.abi3 LIBRARY_OUTPUT_DIRECTORY ${package}
                      C_VISIBILITY_PRESET hidden INSTALL_RPATH $ORIGIN/lib)
target_link_libraries(cliq_python PRIVATE cliq Python::Module)

file(MAKE_DIRECTORY ${package})
file(GLOB entries CONFIGURE_DEPENDS cliq/*.py cliq/*.pyi cliq/py.typed)
foreach(entry ${entries} ${CMAKE_CURRENT_SOURCE_DIR}/cliq/torch ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
  get_filename_component(name ${entry} NAME)
  file(CREATE_LINK ${entry} ${package}/${name} SYMBOLIC)
endforeach()

if(SKBUILD)
  install(TARGETS cliq_python DESTINATION cliq)
  install(TARGETS cliq_command DESTINATION cliq/bin)
  install(DIRECTORY ${PROJECT_SOURCE_DIR}/include DESTINATION cliq)
  # A wheel holds no links, so each library goes by the name that programs load.
  install(FILES $<TARGET_FILE:cliq> DESTINATION cliq/lib RENAME libcliq.so.${PROJECT_VERSION_MAJOR})
  install(DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/cliq DESTINATION cliq/lib OPTIONAL
          FILES_MATCHING PATTERN bench-*.so PATTERN libnccl.so.2)
endif()
