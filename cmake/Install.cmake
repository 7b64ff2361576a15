# The package behind find_package(narrowbit).
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/narrowbit)

install(TARGETS narrowbit EXPORT narrowbitTargets)
install(DIRECTORY include/narrowbit TYPE INCLUDE)
install(EXPORT narrowbitTargets NAMESPACE narrowbit:: DESTINATION ${package_dir})

configure_package_config_file(cmake/narrowbitConfig.cmake.in narrowbitConfig.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(narrowbitConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/narrowbitConfig.cmake
              ${PROJECT_BINARY_DIR}/narrowbitConfigVersion.cmake DESTINATION ${package_dir})
