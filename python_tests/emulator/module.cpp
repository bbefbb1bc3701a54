// The emulator's Python module. In its ops, CPU tensors stand for tensors on the device.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstring>
#include <utility>

#include "accesses.h"
#include "counting.h"
#include "cuda/launch.h"
#include "ordering.h"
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
  using emulator::Settings, emulator::counting::Block, emulator::counting::Launch;
  py::class_<Settings>(m, "Settings")
      .def_readwrite("multiprocessors", &Settings::multiprocessors)
      .def_readwrite("shared_bytes", &Settings::shared_bytes)
      .def_readwrite("seed", &Settings::seed)
      .def_readwrite("counting", &Settings::counting)
      .def_readwrite("lists_sites", &Settings::lists_sites)
      .def_readwrite("removed_site", &Settings::removed_site);
  m.attr("settings") = py::cast(&emulator::settings, py::return_value_policy::reference);
  py::class_<Block>(m, "Block")
      .def_readonly("bytes", &Block::bytes)
      .def_readonly("operations", &Block::operations)
      .def_readonly("serial_operations", &Block::serial_operations)
      .def_readonly("round_trips", &Block::round_trips)
      .def_readonly("phase", &Block::phase);
  py::class_<Launch>(m, "Launch")
      .def_readonly("kernel", &Launch::kernel)
      .def_readonly("resident", &Launch::resident)
      .def_readonly("bytes_asked", &Launch::bytes_asked)
      .def_readonly("bytes_moved", &Launch::bytes_moved)
      .def_readonly("bytes_wide", &Launch::bytes_wide)
      .def_readonly("bytes_fresh", &Launch::bytes_fresh)
      .def_readonly("bytes_written", &Launch::bytes_written)
      .def_readonly("bank_conflicts", &Launch::bank_conflicts)
      .def_readonly("blocks", &Launch::blocks);
  m.def("take_counts", emulator::counting::take);
  m.def("take_sites", [] { return std::exchange(emulator::ordering::sites, {}); });
  m.def("forget_allowed", emulator::forget_allowed);
  m.def("run_broken_kernel", run_broken_kernel);

  const auto shapes = [](const Graph& graph) {
    py::list all;
    for (const auto& x : graph.launches)
      all.append(py::make_tuple(x.name, x.blocks, x.shared_bytes));
    return all;
  };
  py::class_<Graph>(m, "Graph")
      .def_property_readonly("shapes", shapes)
      .def("replay", [](const Graph& graph) {
        emulator::forget_allowed();
        for (const auto& tensor : graph.tensors) allow(tensor);
        for (const auto& launch : graph.launches) emulator::run(launch);
      });
  m.def("begin_capture", [] { capturing = true; });
  m.def("end_capture", [] { return capturing = false, std::exchange(captured, {}); });
}
