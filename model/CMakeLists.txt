if(QUARRY_STANDALONE)
  set(products cpu/without_onednn.cc)
else()
  find_package(nlohmann_json CONFIG REQUIRED)
  find_package(hwy CONFIG REQUIRED)
  find_package(dnnl CONFIG REQUIRED)
  set(products cpu/onednn.cc)
endif()
if(NOT QUARRY_TORCH)
  find_package(Torch CONFIG REQUIRED)
endif()

quarry_library(quarry_model_description
  SOURCES architecture.cc chat.cc checkpoint.cc config/config.cc config/families.cc config/rope.cc
          layers.cc safetensors.cc sizes.cc source_view.cc tokenizer/vocabulary.cc
  LINKS quarry_base nlohmann_json::nlohmann_json)

# Kernels are compiled for AVX-512, AVX2 and the baseline; other targets would add nothing.
quarry_library(quarry_row_kernels SOURCES cpu/kernels.cc cpu/narrow.cc cpu/short_kernels.cc
                                  LINKS hwy::hwy)
target_compile_options(quarry_row_kernels PRIVATE -O3)
target_compile_definitions(quarry_row_kernels PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")

# oneDNN comes before libtorch, which may export an older copy of it.
quarry_cuda_library(quarry_model
  SOURCES autograd.cc block.cc cpu/attention.cc cpu/cpu_ops.cc cpu/delta.cc cpu/matmul.cc
          cpu/parallel.cc cpu/short_operand.cc
          cuda/cuda_ops.cc cuda/delta.cu cuda/rows.cu cuda/stream.cc decoder.cc
          device.cc ends.cc mixers.cc mixture.cc plain_ops.cc tensor_io.cc token_tree.cc weights.cc ${products}
  LINKS quarry_model_description quarry_row_kernels $<TARGET_NAME_IF_EXISTS:DNNL::dnnl>
        OpenMP::OpenMP_CXX torch_cpu)

if(QUARRY_STANDALONE)
  return()
endif()

# So that what only the standalone build links is compiled and linted too.
add_library(quarry_stand_ins OBJECT cpu/without_libhwy.cc cpu/without_onednn.cc)
quarry_configure(quarry_stand_ins PRIVATE quarry_model)

pkg_check_modules(unicode REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc)

quarry_library(quarry_tokenizer
  SOURCES tokenizer/bpe.cc tokenizer/regex.cc tokenizer/steps.cc tokenizer/tokenizer.cc
  LINKS quarry_model_description PkgConfig::unicode)

quarry_library(quarry_chat_template
  SOURCES chat_template.cc jinja/expression.cc jinja/library.cc jinja/operators.cc jinja/strings.cc
          jinja/template.cc jinja/tokens.cc jinja/value.cc
  LINKS quarry_tokenizer)
