#include "torch/tape.h"

#include <pybind11/stl.h>

#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <variant>

#include "cpu/isa.h"
#include "cpu/linear.h"
#include "cpu/team.h"
#include "torch/call.h"

namespace sfi::binding {
namespace {

namespace py = pybind11;
using Sizes = std::vector<int64_t>;

// A tensor as Python describes it: its address, dtype, shape and strides.
using Described = std::tuple<intptr_t, int32_t, Sizes, Sizes>;

struct View {
  char* data;
  int32_t dtype;
  Sizes shape, strides;

  View(Described d)  // NOLINT: it converts
      : data(reinterpret_cast<char*>(std::get<0>(d))),
        dtype(std::get<1>(d)),
        shape(std::move(std::get<2>(d))),
        strides(std::move(std::get<3>(d))) {}

  int64_t item_bytes() const { return kDtypeBytes >> 4 * dtype & 15; }
  int64_t count() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
  }

  // In bytes, along a dimension of `like`, to which it is broadcast.
  int64_t stride_along(const View& like, size_t dim) const {
    const size_t missing = like.shape.size() - shape.size();
    if (dim < missing || shape[dim - missing] == 1) return 0;
    return strides[dim - missing] * item_bytes();
  }

  Tensor tensor() const {
    int32_t own = 0;
#define SFI_MATCH(code, torch_name, bytes, is_floating) \
  if (dtype == code) own = aoti_torch_dtype_##torch_name();
    SFI_FOR_EACH_DTYPE(SFI_MATCH)
#undef SFI_MATCH
    AtenTensorHandle handle;
    TORCH_ERROR_CODE_CHECK(
        aoti_torch_create_tensor_from_blob(data, shape.size(), shape.data(), strides.data(), 0, own,
                                           aoti_torch_device_type_cpu(), 0, &handle));
    return Tensor(handle);
  }
};

// Orders the dimensions as `out` lies in memory, and joins those that continue one another.
cpu::Elementwise plan_loops(const std::vector<View>& views) {
  const View& out = views[0];
  if (out.shape.size() >= cpu::kStridedDims) throw std::invalid_argument("too many dimensions");
  std::vector<size_t> order;
  for (size_t dim = 0; dim < out.shape.size(); ++dim) {
    if (out.shape[dim] > 1) order.push_back(dim);
  }
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return out.strides[a] < out.strides[b]; });

  cpu::Elementwise p{};
  cpu::Strided* const operands[] = {&p.out, &p.a, &p.b};
  std::fill(p.shape, p.shape + cpu::kStridedDims, 1);
  for (size_t i = 0; i < views.size(); ++i)
    *operands[i] = {views[i].data, views[i].dtype, {views[i].item_bytes()}};
  int last = 0;
  for (const size_t dim : order) {
    bool continues = true;
    for (size_t i = 0; i < views.size(); ++i) {
      const int64_t stride = views[i].stride_along(out, dim);
      // One number of a floating operand may stand for a whole row.
      const bool is_spread = dim == order[0] && !stride && traits_of(views[i].dtype).is_floating;
      if (is_spread) operands[i]->strides[0] = 0;
      continues &= stride == operands[i]->strides[last] * p.shape[last];
    }
    if (!continues) {
      ++last;
      for (size_t i = 0; i < views.size(); ++i)
        operands[i]->strides[last] = views[i].stride_along(out, dim);
    }
    p.shape[last] *= out.shape[dim];
  }
  return p;
}

// An argument for torch's dispatcher.
struct Argument {
  std::variant<std::nullopt_t, Tensor, bool, int64_t, double, std::string, Sizes> value;
  bool is_optional;

  StableIValue boxed() const {
    return std::visit(
        [&](const auto& x) {
          if constexpr (!std::is_same_v<decltype(x), const std::nullopt_t&>) {
            if (is_optional) return torch::stable::detail::from(std::make_optional(x));
          }
          return torch::stable::detail::from(x);
        },
        value);
  }
};

Argument argument_of(py::handle x, bool is_optional) {
  if (x.is_none()) return {std::nullopt, true};
  if (py::isinstance<py::tuple>(x)) return {View(x.cast<Described>()).tensor(), is_optional};
  if (py::isinstance<py::bool_>(x)) return {x.cast<bool>(), is_optional};
  if (py::isinstance<py::int_>(x)) return {x.cast<int64_t>(), is_optional};
  if (py::isinstance<py::float_>(x)) return {x.cast<double>(), is_optional};
  if (py::isinstance<py::str>(x)) return {x.cast<std::string>(), is_optional};
  return {x.cast<Sizes>(), is_optional};
}

// An op that runs torch's own kernel, and whose results are copied to where they were recorded.
struct Dispatch {
  std::string name, overload;
  std::vector<Argument> arguments;
  std::vector<View> results;
  std::vector<StableIValue> stack;

  void run() {
    for (size_t i = 0; i < arguments.size(); ++i) stack[i] = arguments[i].boxed();
    if (torch_call_dispatcher(name.c_str(), overload.c_str(), stack.data(), TORCH_ABI_VERSION))
      throw std::runtime_error(name + " failed in a replayed step");
    for (size_t i = 0; i < results.size(); ++i) {
      const View& to = results[i];
      const auto result = torch::stable::detail::to<Tensor>(stack[i]);
      if (result.data_ptr() == to.data) continue;  // It works in place.
      if (result.sizes().vec() != to.shape || result.strides().vec() != to.strides)
        throw std::runtime_error(name + " gave another layout than it was recorded with");
      std::memcpy(to.data, result.data_ptr(), to.count() * to.item_bytes());
    }
  }
};

class Tape {
 public:
  void add_elementwise(const std::string& op, std::vector<Described> tensors, float number) {
    using cpu::Arithmetic;
    static const std::map<std::string, Arithmetic> kOps = {{"copy", Arithmetic::kCopy},
                                                           {"add", Arithmetic::kAdd},
                                                           {"sub", Arithmetic::kSubtract},
                                                           {"mul", Arithmetic::kMultiply},
                                                           {"div", Arithmetic::kDivide}};
    const std::vector<View> views(tensors.begin(), tensors.end());
    if (!views.at(0).count()) return;
    cpu::Elementwise p = plan_loops(views);
    p.op = kOps.at(op), p.number = number;
    entries_.emplace_back(p);
  }

  // Layers that follow each other on the same input share one round of the threads.
  void add_linear(Described x, Described weight, intptr_t bias, intptr_t scale, intptr_t out,
                  bool is_dynamic) {
    const View input(std::move(x)), matrix(std::move(weight));
    cpu::Linear p{};
    p.weights = cpu::weight_format(scale != 0, is_dynamic);
    p.dtype = input.dtype, p.out_features = matrix.shape[0], p.in_features = matrix.shape[1];
    p.rows = static_cast<int32_t>(input.count() / p.in_features);
    p.x = input.data, p.weight = matrix.data, p.out = reinterpret_cast<char*>(out);
    p.bias = reinterpret_cast<const char*>(bias), p.scale = reinterpret_cast<const float*>(scale);
    Linears* last = entries_.empty() ? nullptr : std::get_if<Linears>(&entries_.back());
    if (last && cpu::share_input(last->back(), p)) return last->push_back(p);
    entries_.emplace_back(Linears{p});
  }

  void add_dispatch(std::string name, std::string overload,
                    const std::vector<std::pair<py::object, bool>>& arguments,
                    std::vector<Described> results, bool is_solo) {
    Dispatch op{std::move(name), std::move(overload), {}, {results.begin(), results.end()}, {}};
    for (const auto& [x, is_optional] : arguments)
      op.arguments.push_back(argument_of(x, is_optional));
    op.stack.resize(std::max(arguments.size(), results.size()));
    if (is_solo) solos_.push_back(entries_.size());
    entries_.emplace_back(std::move(op));
  }

  void add_call(py::function call) {
    solos_.push_back(entries_.size());
    entries_.emplace_back(std::move(call));
  }

  void run() {
    const py::gil_scoped_release released;
    const auto start = std::chrono::steady_clock::now();
    const auto time_before = kernel_time;
    size_t begin = 0;
    for (const size_t solo : solos_) {
      run_as_team(begin, solo);
      run_entry(entries_[solo]);
      begin = solo + 1;
    }
    run_as_team(begin, entries_.size());
    kernel_time = time_before + (std::chrono::steady_clock::now() - start);
  }

  std::map<std::string, int> counts() const {
    static const char* const kNames[] = {"elementwise", "linear", "dispatch", "call"};
    std::map<std::string, int> counts;
    for (const Entry& entry : entries_) ++counts[kNames[entry.index()]];
    return counts;
  }

 private:
  using Linears = std::vector<cpu::Linear>;
  using Entry = std::variant<cpu::Elementwise, Linears, Dispatch, py::function>;

  static void run_entry(Entry& entry) {
    if (const auto* p = std::get_if<cpu::Elementwise>(&entry)) {
      cpu::kernels().elementwise(*p);
    } else if (const auto* layers = std::get_if<Linears>(&entry)) {
      cpu::linear(torch_threads(), layers->data(), layers->size());
    } else if (auto* op = std::get_if<Dispatch>(&entry)) {
      op->run();
    } else {
      const py::gil_scoped_acquire acquired;
      std::get<py::function>(entry)();
    }
  }

  void run_as_team(size_t begin, size_t end) {
    if (begin == end) return;
    cpu::Team(torch_threads()).run([&](const sfi_context& threads) {
      struct Leading {
        ~Leading() { team_threads.reset(); }
      } leading;
      team_threads = threads;
      for (size_t i = begin; i < end; ++i) run_entry(entries_[i]);
    });
  }

  std::vector<Entry> entries_;
  std::vector<size_t> solos_;  // the entries that need Python, or torch's threads for themselves
};

}  // namespace

void define_tape(py::module_& module) {
  py::dict dtypes;
#define SFI_NAME(code, torch_name, bytes, is_floating) dtypes[#torch_name] = int32_t{code};
  SFI_FOR_EACH_DTYPE(SFI_NAME)
#undef SFI_NAME
  module.attr("DTYPES") = dtypes;
  py::class_<Tape>(module, "Tape", py::module_local())
      .def(py::init<>())
      .def("add_elementwise", &Tape::add_elementwise)
      .def("add_linear", &Tape::add_linear)
      .def("add_dispatch", &Tape::add_dispatch)
      .def("add_call", &Tape::add_call)
      .def("run", &Tape::run)
      .def("counts", &Tape::counts);
}

}  // namespace sfi::binding
