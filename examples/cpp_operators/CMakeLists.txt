# opgen build ops.toml && opgen emit-c ops.opgen -o out
# cmake -B build && cmake --build build && build/operators
cmake_minimum_required(VERSION 3.16)
project(operators C CXX)
add_subdirectory(out)
add_executable(operators main.cpp)
target_compile_features(operators PRIVATE cxx_std_17)
target_link_libraries(operators PRIVATE ops)
