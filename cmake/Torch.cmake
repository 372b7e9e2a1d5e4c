# Defines torch_cpu as the libtorch inside the PyTorch package QUARRY_TORCH.

# The package's own config would ask for the whole CUDA toolkit.
add_library(torch_cpu INTERFACE)
target_link_libraries(torch_cpu INTERFACE
  ${QUARRY_TORCH}/lib/libtorch_cpu.so ${QUARRY_TORCH}/lib/libc10.so)
target_link_options(torch_cpu INTERFACE LINKER:--allow-shlib-undefined)

# Nothing names a symbol of these libraries: they register their kernels as they load.
foreach(library torch_cuda torch_xpu)
  set(path ${QUARRY_TORCH}/lib/lib${library}.so)
  if(library STREQUAL torch_cuda AND QUARRY_CUDA OR library STREQUAL torch_xpu AND EXISTS ${path})
    target_link_libraries(torch_cpu INTERFACE "-Wl,--push-state,--no-as-needed,${path},--pop-state")
  endif()
endforeach()

# These must hide the toolchain's copies, while the package's Protobuf and oneDNN must not.
set(headers ${PROJECT_BINARY_DIR}/torch-include)
file(MAKE_DIRECTORY ${headers})
foreach(folder ATen c10 caffe2 torch)
  file(CREATE_LINK ${QUARRY_TORCH}/include/${folder} ${headers}/${folder} SYMBOLIC)
endforeach()
set_target_properties(torch_cpu PROPERTIES
  INTERFACE_TORCH_HEADERS ${headers} TRANSITIVE_COMPILE_PROPERTIES TORCH_HEADERS)

# A process has one OpenMP runtime, and the package brings its own.
if(EXISTS ${QUARRY_TORCH}/lib/libgomp.so.1)
  set(OpenMP_gomp_LIBRARY ${QUARRY_TORCH}/lib/libgomp.so.1 CACHE FILEPATH "")
endif()
