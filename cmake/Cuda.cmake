# The CUDA compiler and runtime. CUDACXX, CUDAHOSTCXX and CUDAARCHS choose, as usual.

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
# The newest that nvcc has.
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")

find_library(CUDA_RUNTIME cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
add_library(cuda_runtime INTERFACE)
target_link_libraries(cuda_runtime INTERFACE ${CUDA_RUNTIME} ${CMAKE_DL_LIBS} rt pthread)
# libtorch keeps to its own copy.
target_link_options(cuda_runtime INTERFACE LINKER:--exclude-libs,libcudart_static.a)

# nvcc's host compiler may be older than the one that links, and must not lend it its libraries.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
set(CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES "")
set(CMAKE_CUDA_IMPLICIT_LINK_LIBRARIES "")
