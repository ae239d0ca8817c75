// A process group whose all-gather is a Python function, so that ranks can share a process.
#pragma once

#include <torch/extension.h>

namespace c10d {

enum class ReduceOp { SUM, MIN, MAX };

struct AllreduceOptions {
    ReduceOp reduceOp;
};

struct ProcessGroup {
    int rank, size;
    py::function all_gather;

    std::string getBackendName() const { return "gloo"; }
    int getRank() const { return rank; }
    int getSize() const { return size; }

    ProcessGroup *allreduce(std::vector<at::Tensor> &tensors, AllreduceOptions options) {
        py::gil_scoped_acquire gil;
        const char *reductions[] = {"sum", "min", "max"};
        std::string reduction = reductions[int(options.reduceOp)];
        int32_t &ballot = *tensors.at(0).data_ptr<int32_t>();
        py::object ballots = all_gather("all-reduce-" + reduction, ballot);
        ballot = py::module::import("builtins").attr(reduction.c_str())(ballots).cast<int32_t>();
        return this;
    }

    void wait() const {}
};

} // namespace c10d
