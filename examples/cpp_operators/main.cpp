// Softmax and PReLU from a recipe, on the best device that the machine has. Usage: operators [DEVICE]
#include <iostream>
#include <memory>
#include <stdexcept>
#include <vector>

#include "ops.h"

static void check(int status, const ops_t *ops) {
  if (status) throw std::runtime_error(ops_error(ops));
}

// Floats in the memory that the handle's device takes. A program that has its own, from cudaMalloc or new, passes
// those.
class Array {
 public:
  Array(ops_t *ops, const std::vector<float> &values) : ops_(ops), size_(values.size()), data_(nullptr, Free{ops}) {
    void *data;
    check(ops_array_allocate(ops, size_ * sizeof(float), &data), ops);
    data_.reset(static_cast<float *>(data));
    check(ops_array_upload(ops, nullptr, data, values.data(), size_ * sizeof(float)), ops);
  }

  float *data() const { return data_.get(); }

  void print(const char *name) const {
    std::vector<float> values(size_);
    check(ops_array_download(ops_, nullptr, values.data(), data(), size_ * sizeof(float)), ops_);
    std::cout << name << ':';
    for (float value : values) std::cout << ' ' << value;
    std::cout << '\n';
  }

 private:
  struct Free {
    ops_t *ops;
    void operator()(float *data) const { ops_array_free(ops, data); }
  };
  ops_t *ops_;
  size_t size_;
  std::unique_ptr<float, Free> data_;
};

int main(int argc, char **argv) try {
  ops_t *ops;
  check(ops_open(&ops, argc > 1 ? argv[1] : "auto", nullptr), nullptr);
  std::unique_ptr<ops_t, decltype(&ops_close)> owner(ops, ops_close);
  check(ops_verify(ops), ops);
  std::cout << "verified on " << ops_device_name(ops) << '\n';
  std::cout.precision(3);

  Array x(ops, {1, 2, 3, -4, -4, -4}), slopes(ops, {0.5, 0.25}), y(ops, std::vector<float>(6));
  check(ops_softmax(ops, nullptr, 2, 3, x.data(), y.data()), ops);
  y.print("softmax");
  check(ops_prelu(ops, nullptr, 1, 2, 3, x.data(), slopes.data(), y.data()), ops);
  y.print("prelu");
} catch (const std::exception &error) {
  std::cerr << error.what() << '\n';
  return 1;
}
