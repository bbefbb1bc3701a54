// The emulator's Python module. In its ops, CPU tensors stand for tensors on the device.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <utility>

#include "accesses.h"
#include "cuda/launch.h"
#include "torch/device.h"

namespace {

// Launches with their parameters frozen, and the memory that those point to.
struct Graph {
  std::vector<emulator::Launch> launches;
  std::vector<torch::stable::Tensor> tensors;
};
Graph captured;
bool capturing = false;

void allow(const torch::stable::Tensor& tensor) {
  int64_t last = 0;
  for (int64_t i = 0; i < tensor.dim(); ++i) last += (tensor.size(i) - 1) * tensor.stride(i);
  const size_t bytes = tensor.numel() ? (last + 1) * tensor.element_size() : 0;
  emulator::allow(tensor.data_ptr(), bytes);
  // Only the workspace consists of bytes. It starts as garbage.
  if (tensor.scalar_type() == torch::headeronly::ScalarType::Byte)
    std::memset(tensor.data_ptr(), 0xff, bytes);
}

}  // namespace

void emulator::enqueue(Launch launch) {
  capturing ? captured.launches.push_back(std::move(launch)) : run(launch);
}

namespace sfi::binding {

Device device_of(const torch::stable::Tensor&) { return {SFI_CUDA, 0}; }
void* current_stream(int32_t) { return nullptr; }

void* address_of(const torch::stable::Tensor& tensor) {
  capturing ? captured.tensors.push_back(tensor) : allow(tensor);
  return tensor.data_ptr();
}

}  // namespace sfi::binding

void run_broken_kernel(const std::string& kind);

PYBIND11_MODULE(_emulator, m) {
  namespace py = pybind11;
  using emulator::Counts, emulator::Settings;
  py::class_<Settings>(m, "Settings")
      .def_readwrite("multiprocessors", &Settings::multiprocessors)
      .def_readwrite("shared_bytes", &Settings::shared_bytes)
      .def_readwrite("seed", &Settings::seed)
      .def_readwrite("counting", &Settings::counting);
  m.attr("settings") = py::cast(&emulator::settings, py::return_value_policy::reference);
  py::class_<Counts>(m, "Counts")
      .def_readonly("kernel", &Counts::kernel)
      .def_readonly("bytes_asked", &Counts::bytes_asked)
      .def_readonly("bytes_moved", &Counts::bytes_moved)
      .def_readonly("bytes_wide", &Counts::bytes_wide)
      .def_readonly("bank_conflicts", &Counts::bank_conflicts)
      .def_readonly("bytes_by_block", &Counts::bytes_by_block);
  m.def("take_counts", [] { return std::exchange(emulator::counts, {}); });
  m.def("forget_allowed", emulator::forget_allowed);
  m.def("run_broken_kernel", run_broken_kernel);

  py::class_<Graph>(m, "Graph").def("replay", [](const Graph& graph) {
    emulator::forget_allowed();
    for (const auto& tensor : graph.tensors) allow(tensor);
    for (const auto& launch : graph.launches) emulator::run(launch);
  });
  m.def("begin_capture", [] { capturing = true; });
  m.def("end_capture", [] { return capturing = false, std::exchange(captured, {}); });
}
