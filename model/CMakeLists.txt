find_package(nlohmann_json CONFIG REQUIRED)
pkg_check_modules(unicode REQUIRED IMPORTED_TARGET libpcre2-8 libutf8proc)

quarry_library(quarry_model_description
  SOURCES architecture.cc chat.cc checkpoint.cc config/config.cc config/families.cc config/rope.cc
          layers.cc safetensors.cc sizes.cc source_view.cc tokenizer/vocabulary.cc
  LINKS quarry_base nlohmann_json::nlohmann_json)

quarry_library(quarry_tokenizer
  SOURCES tokenizer/bpe.cc tokenizer/regex.cc tokenizer/steps.cc tokenizer/tokenizer.cc
  LINKS quarry_model_description PkgConfig::unicode)

quarry_library(quarry_chat_template
  SOURCES chat_template.cc jinja/expression.cc jinja/library.cc jinja/operators.cc jinja/strings.cc
          jinja/template.cc jinja/tokens.cc jinja/value.cc
  LINKS quarry_tokenizer)

find_package(hwy CONFIG REQUIRED)
find_package(dnnl CONFIG REQUIRED)
find_package(OpenMP REQUIRED)
find_package(Torch CONFIG REQUIRED)

# Kernels are compiled for AVX-512, AVX2 and the baseline; other targets would add nothing.
quarry_library(quarry_row_kernels SOURCES cpu/kernels.cc cpu/narrow.cc cpu/short_kernels.cc
                                  LINKS hwy::hwy)
target_compile_options(quarry_row_kernels PRIVATE -O3)
target_compile_definitions(quarry_row_kernels PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4|HWY_AVX3_DL|HWY_AVX3_ZEN4|HWY_AVX3_SPR|HWY_AVX10_2)")

# oneDNN comes before libtorch, which may export an older copy of it.
quarry_library(quarry_model
  SOURCES autograd.cc block.cc cpu/attention.cc cpu/cpu_ops.cc cpu/delta.cc cpu/matmul.cc
          cpu/parallel.cc decoder.cc ends.cc mixers.cc mixture.cc plain_ops.cc tensor_io.cc
          token_tree.cc weights.cc
  LINKS quarry_model_description quarry_row_kernels DNNL::dnnl OpenMP::OpenMP_CXX torch_cpu)
