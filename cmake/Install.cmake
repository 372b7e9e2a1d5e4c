# What `cmake --install` puts beside the programs.

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/links)
file(CREATE_LINK ../${QUARRY_LIBEXEC}/bin/quarry ${PROJECT_BINARY_DIR}/links/quarry SYMBOLIC)
install(FILES ${PROJECT_BINARY_DIR}/links/quarry DESTINATION bin)

# `./dev` links it into the build. Without it, QUARRY_ONNXRUNTIME has to name one.
install(CODE "file(REAL_PATH [[${PROJECT_BINARY_DIR}/lib/libonnxruntime.so]] onnxruntime)")
install(CODE "file(INSTALL \"\${onnxruntime}\" RENAME libonnxruntime.so OPTIONAL
                   DESTINATION \"\${CMAKE_INSTALL_PREFIX}/${QUARRY_LIBEXEC}/lib\")")

install(DIRECTORY recipes DESTINATION share/quarry)
install(DIRECTORY docs DESTINATION share/doc/quarry)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION share/doc/quarry)
