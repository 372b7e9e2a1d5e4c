quarry_library(quarry_quant_description
  SOURCES method_description.cc quantized_layer.cc
  LINKS quarry_model_description)

quarry_library(quarry_quant_kernels SOURCES cpu/kernels.cc LINKS quarry_row_kernels)

quarry_library(quarry_quant
  SOURCES cpu/byte_gradient.cc method.cc quantized_matrix.cc rounding.cc sign_round.cc
          solve/factor.cc solve/round_matrix.cc solve/sweep.cc stored_states.cc
  LINKS quarry_model quarry_quant_description quarry_quant_kernels)
