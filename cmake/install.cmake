# `make install` and `make deb`. What is installed names no absolute path, so it can be moved.
set(CMAKE_INSTALL_LIBDIR lib CACHE PATH "Where libraries go, under the prefix")
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/cliq)

install(TARGETS cliq cliq_static EXPORT cliq)
install(DIRECTORY include/ DESTINATION include)
install(TARGETS cliq_command DESTINATION bin)
# The command looks for these beside itself. The drop-in must stay off the loader's path, where NVIDIA's library is.
install(TARGETS cliq_nccl LIBRARY DESTINATION lib/cliq)
if(TARGET bench-cuda)
  install(TARGETS bench-cuda DESTINATION lib/cliq)
endif()
install(FILES docs/cliq.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES README.md LICENSE DESTINATION share/doc/cliq)
install(DIRECTORY docs DESTINATION share/doc/cliq FILES_MATCHING PATTERN *.md PATTERN *.svg)

install(EXPORT cliq NAMESPACE cliq:: FILE cliq-targets.cmake DESTINATION ${package_folder})
write_basic_package_version_file(cliq-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES cmake/cliq-config.cmake ${PROJECT_BINARY_DIR}/cliq-config-version.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH up_to_prefix /${CMAKE_INSTALL_LIBDIR}/pkgconfig /)
configure_file(cmake/cliq.pc.in cliq.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/cliq.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The cliq authors")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libibverbs1, ibverbs-providers")
include(CPack)
