quarry_library(quarry_quant_description
  SOURCES bit_stream.cc method_description.cc quantized_layer.cc
  LINKS quarry_model_description)

quarry_library(quarry_quant_kernels
  SOURCES cpu/grid_search.cc cpu/kernels.cc cpu/rough_product.cc
  LINKS quarry_row_kernels)
target_compile_options(quarry_quant_kernels PRIVATE -O3)

quarry_cuda_library(quarry_quant
  SOURCES backend.cc by_rows.cc check.cc cpu/byte_linear.cc cpu/byte_product.cc cpu/cpu_backend.cc
          cuda/columns.cu cuda/cuda_backend.cc cuda/fp8.cu cuda/fp8_linear.cc cuda/round_columns.cc
          cuda/steps.cu descent.cc experts.cc importance.cc method.cc plain_backend.cc
          quantized_matrix.cc refinement.cc rounding.cc samples.cc sensitivity/gauge.cc sensitivity/head.cc
          sensitivity/step.cc solve/candidates.cc solve/factor.cc
          solve/heads.cc solve/hessian.cc solve/round_matrix.cc solve/sweep.cc stored_states.cc
          tuned_linear.cc
  LINKS quarry_model quarry_quant_description quarry_quant_kernels)
if(QUARRY_CUDA)
  set_source_files_properties(backend.cc PROPERTIES COMPILE_DEFINITIONS QUARRY_CUDA)
endif()
