# cmake -DNAME=kName -DFILES=a,b -DOUTPUT=name.cc -P Embed.cmake
# Defines quarry::NAME as the text of the files, one after another.

string(REPLACE "," ";" FILES "${FILES}")
file(WRITE ${OUTPUT} "#include <string_view>
using namespace std::literals;
namespace quarry {
extern const std::string_view ${NAME} = R\"embedded(")
foreach(path ${FILES})
  file(READ ${path} text)
  file(APPEND ${OUTPUT} "${text}\n")
endforeach()
file(APPEND ${OUTPUT} ")embedded\"sv;\n}\n")
