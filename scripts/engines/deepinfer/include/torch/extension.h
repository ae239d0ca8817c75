// As much of torch's C++ interface as DeepInfer's scheduler uses: checks, and small dense arrays.
// The real header takes most of a minute to compile, and ties the build to one release of torch.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/stl.h>
#include <sys/time.h>

#include <format>
#include <numeric>
#include <sstream>

namespace py = pybind11;

namespace c10 {

using std::nullopt;
using std::optional;

template <typename... Parts> [[noreturn]] void fail(const Parts &...parts) {
    std::ostringstream message;
    (message << ... << parts);
    throw std::runtime_error(message.str());
}

} // namespace c10

#define TORCH_CHECK(holds, ...) \
    ((holds) ? void() : c10::fail(__FILE_NAME__, ": ", __func__, ": expected " #holds ". " __VA_OPT__(, ) __VA_ARGS__))
#define TORCH_CHECK_EQ(a, b) TORCH_CHECK((a) == (b), (a), " vs. ", (b))
#define TORCH_CHECK_GE(a, b) TORCH_CHECK((a) >= (b), (a), " vs. ", (b))
#define TORCH_CHECK_GT(a, b) TORCH_CHECK((a) > (b), (a), " vs. ", (b))
#define TORCH_CHECK_LE(a, b) TORCH_CHECK((a) <= (b), (a), " vs. ", (b))
#define TORCH_CHECK_LT(a, b) TORCH_CHECK((a) < (b), (a), " vs. ", (b))

namespace torch {

enum ScalarType { kInt32, kFloat32, kBool };
using IntArrayRef = std::vector<int64_t>;

struct Device {
    bool is_cpu() const { return true; }
};
inline constexpr Device kCPU, kCUDA;

struct TensorOptions {
    ScalarType type = kFloat32;
    TensorOptions dtype(ScalarType other) const { return {other}; }
    TensorOptions device(Device) const { return *this; }
};

template <typename T, int dimensions> struct TensorAccessor {
    T *data;
    const int64_t *sizes, *unused_strides;

    decltype(auto) operator[](int64_t index) const {
        TORCH_CHECK(dimensions == 2 || index < sizes[0]);
        if constexpr (dimensions == 1) {
            return data[index];
        } else {
            return TensorAccessor<T, 1>{data + index * sizes[1], sizes + 1, nullptr};
        }
    }
};

// It holds no Python object, because the scheduler makes and drops tensors without the GIL.
struct Tensor {
    IntArrayRef shape;
    ScalarType type = kFloat32;
    std::shared_ptr<int32_t[]> words;

    const IntArrayRef &sizes() const { return shape; }
    int64_t size(int dimension) const { return shape.at(dimension); }
    int64_t dim() const { return shape.size(); }
    int64_t numel() const { return std::accumulate(shape.begin(), shape.end(), int64_t(1), std::multiplies()); }
    size_t nbytes() const { return numel() * sizeof(int32_t); }
    ScalarType scalar_type() const { return type; }
    Device device() const { return kCPU; }
    bool is_contiguous() const { return true; }

    template <typename T = void> T *data_ptr() const { return reinterpret_cast<T *>(words.get()); }
    template <typename T> T *mutable_data_ptr() const { return data_ptr<T>(); }
    template <typename T> const T *const_data_ptr() const { return data_ptr<T>(); }
    template <typename T> T item() const { return *data_ptr<T>(); }
    template <typename T, int dimensions> TensorAccessor<T, dimensions> accessor() const {
        TORCH_CHECK_EQ(dim(), dimensions);
        return {data_ptr<T>(), shape.data(), nullptr};
    }

    // Only the cloning of a forked request calls these.
    Tensor operator[](int64_t) const { c10::fail("there is no device memory"); }
    void zero_() const { c10::fail("there is no device memory"); }
};

inline Tensor full(IntArrayRef shape, int32_t value, TensorOptions options) {
    Tensor tensor{std::move(shape), options.type};
    tensor.words = std::make_shared<int32_t[]>(tensor.numel(), value);
    return tensor;
}
inline Tensor empty(IntArrayRef shape, TensorOptions options) { return full(std::move(shape), 0, options); }
inline Tensor tensor(int32_t value, TensorOptions options) { return full({}, value, options); }
template <typename... Arguments> Tensor from_blob(Arguments...);

} // namespace torch

namespace at = torch;

// A torch tensor or a numpy array is copied in, and a numpy array of int32 is copied out.
template <> struct pybind11::detail::type_caster<torch::Tensor> {
    PYBIND11_TYPE_CASTER(torch::Tensor, const_name("Tensor"));

    bool load(handle source, bool) {
        bool is_array = isinstance<array>(source);
        if (!is_array && !hasattr(source, "numpy")) {
            return false;
        }
        object dense = is_array ? reinterpret_borrow<object>(source) : source.attr("numpy")();
        auto values = array::ensure(dense, array::c_style);
        if (values.itemsize() != sizeof(int32_t)) {
            return false;
        }
        auto type = values.dtype().kind() == 'f' ? torch::kFloat32 : torch::kInt32;
        value = torch::empty({values.shape(), values.shape() + values.ndim()}, {type});
        std::memcpy(value.data_ptr(), values.data(), value.nbytes());
        return true;
    }

    static handle cast(const torch::Tensor &tensor, return_value_policy, handle) {
        return array_t<int32_t>(tensor.shape, tensor.data_ptr<int32_t>()).release();
    }
};
