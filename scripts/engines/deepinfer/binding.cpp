// DeepInfer's scheduler, with its own bindings, as a module that needs no GPU. One translation
// unit, so that pybind11 is compiled once.

#include "engine/outputs.hpp"
#include "engine/pybind_scheduler.cpp"
#include "engine/pybind_sequence.cpp"
#include "engine/zos.cpp"

// What those files link to. Nothing is pinned, no request is forked, and the model has no engram.
torch::TensorOptions pinned(torch::ScalarType type) { return {type}; }
uint64_t deepinfer::cuda::utils::get_current_stream() { c10::fail("there is no device"); }
void deepinfer::cuda::utils::cuda_copy_async(void *, void *, size_t, uint64_t) { c10::fail("there is no device"); }
const std::vector<int> &get_engram_lookup_table() { c10::fail("there is no engram"); }
void fill_engram_row(int32_t *, int, const std::vector<int> &, const std::vector<int> &, const std::vector<int> &, int, int32_t, int32_t) {
    c10::fail("there is no engram");
}

namespace {

// Scheduler::schedule, without pybind11's dispatcher. That keeps a stack of calls for each thread,
// but ranks are greenlets of one thread, which enter and leave their votes in the same order.
PyObject *schedule(PyObject *, PyObject *arguments) {
    try {
        auto [scheduler, pool] = py::handle(arguments).cast<std::pair<Scheduler *, SequenceMetadataPool *>>();
        return scheduler->schedule(pool).release().ptr();
    } catch (py::error_already_set &error) {
        error.restore();
    } catch (const std::exception &error) {
        PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
}

void bind_votes(py::module &module) {
    py::class_<c10d::ProcessGroup, std::shared_ptr<c10d::ProcessGroup>>(module, "ProcessGroup", py::module_local())
        .def(py::init<int, int, py::function>())
        .def("rank", &c10d::ProcessGroup::getRank);

    static PyMethodDef definition{"schedule", schedule, METH_VARARGS};
    auto function = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, nullptr));
    module.attr("Scheduler").attr("schedule") = py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
}

// The few bindings of pybind_output.cpp that do not lead to the sampler's kernels.
void bind_outputs(py::module &module) {
    py::class_<RequestOutputPool>(module, "RequestOutputPool").def(py::init<>()).def("release", &RequestOutputPool::release);
    module.def("build_request_outputs", &build_request_outputs, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
        py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
        py::arg("first_token_positions_"));
    module.def("read_output", [](uint64_t address) {
        const auto &output = *reinterpret_cast<RequestOutput *>(address);
        return py::make_tuple(output.request_id, output.token_id, output.token_logprobs, output.finish_reason);
    });
}

// What DeepInfer's input kernels read from a SequenceMetadata, and its bindings do not show.
void bind_inputs(py::module &module) {
    module.def("block_table", [](const SequenceMetadata &metadata) { return metadata.block_table; });
    module.def("token_ids", [](const SequenceMetadata &metadata, size_t start, size_t end) {
        const auto &tokens = metadata.seq_data->token_ids;
        end = std::min(end, tokens.size());
        return std::vector<int>(tokens.begin() + std::min(start, end), tokens.begin() + end);
    });
}

} // namespace

PYBIND11_MODULE(_stepcheck, module) {
    deepinfer::engine::pybind_engine_sequence(module);
    deepinfer::engine::pybind_engine_scheduler(module);
    bind_votes(module);
    bind_outputs(module);
    bind_inputs(module);
}
