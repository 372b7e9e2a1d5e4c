# Packs what `./dev package` has built. It passes env/conda.txt as the variant, so the libraries
# below are those that the programs were linked with, and give the package its requirements.
package:
  name: quarry
  version: ${{ env.get("QUARRY_VERSION") }}

build:
  script:
    env:
      QUARRY_BUILD: ${{ env.get("QUARRY_BUILD") }}
    content: cmake --install "$QUARRY_BUILD" --prefix "$PREFIX" --strip

requirements:
  build:
    - cmake
    - gxx_linux-64
  host:
    - aws-sdk-cpp
    - cpp-httplib
    - libcurl
    - libgrpc
    - libhwy
    - libonnx
    - libparquet
    - libprotobuf
    - libtorch
    - libutf8proc
    - llama.cpp
    - onednn
    - openssl
    - pcre2
    - rocksdb
    - yaml-cpp
  # These have builds of several kinds.
  run:
    - ${{ pin_compatible("libtorch", exact=true) }}
    - ${{ pin_compatible("llama.cpp", exact=true) }}
    - ${{ pin_compatible("onednn", exact=true) }}

tests:
  - script:
      - quarry --version

about:
  summary: Quantizes, converts, evaluates and publishes language models
  license: Apache-2.0
