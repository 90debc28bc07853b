# What `find_package(tilewire)` finds: `cmake --install BUILD --component library --prefix PREFIX`.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/tilewire")
set(only_when_asked COMPONENT library)
if(SKBUILD)
  list(APPEND only_when_asked EXCLUDE_FROM_ALL)  # from the wheel
endif()

install(TARGETS tilewire EXPORT tilewire ARCHIVE ${only_when_asked}
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/tilewire TYPE INCLUDE ${only_when_asked})
install(EXPORT tilewire NAMESPACE tilewire:: FILE tilewire-targets.cmake
        DESTINATION "${package_folder}" ${only_when_asked})
write_basic_package_version_file(tilewire-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/tilewire-config.cmake "${PROJECT_BINARY_DIR}/tilewire-config-version.cmake"
        DESTINATION "${package_folder}" ${only_when_asked})
