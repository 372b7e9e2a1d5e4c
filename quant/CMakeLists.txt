quarry_library(quarry_quant_description
  SOURCES bit_stream.cc method_description.cc quantized_layer.cc
  LINKS quarry_model_description)

quarry_library(quarry_quant_kernels
  SOURCES cpu/grid_search.cc cpu/kernels.cc cpu/rough_product.cc
  LINKS quarry_row_kernels)
target_compile_options(quarry_quant_kernels PRIVATE -O3)

quarry_cuda_library(quarry_quant
  SOURCES by_rows.cc cpu/byte_product.cc cpu/tuned_linear.cc descent.cc experts.cc importance.cc
          method.cc quantized_matrix.cc refinement.cc rounding.cc solve/factor.cc solve/heads.cc
          solve/hessian.cc solve/round_matrix.cc solve/sweep.cc stored_states.cc
  LINKS quarry_model quarry_quant_description quarry_quant_kernels)
if(QUARRY_CUDA)
  set_source_files_properties(backend.cc PROPERTIES COMPILE_DEFINITIONS QUARRY_CUDA)
endif()
